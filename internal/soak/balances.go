//go:build unix

package main

import (
	"maps"
	"slices"
	"time"
)

// transferTally counts the transfers between wallets.
type transferTally struct{ paid, refused, poisoned, failedTries, repeats int }

// checkTransfers requires each wallet to hold just what the askers' answers add up to. No fault excuses a difference.
func (v *verdict) checkTransfers(events []*event) {
	n := &v.transfers
	var asks []*event
	answers, found := map[note]receipt{}, map[string]wallet{}
	for _, e := range events {
		switch e.What {
		case asked:
			asks = append(asks, e)
		case answered:
			if first, ok := answers[e.note]; !ok {
				answers[e.note] = e.Receipt
			} else if n.repeats++; first != e.Receipt {
				v.fail(repeat, "%v got %+v, and at %s %+v", e.note, first, clock(e), e.Receipt)
			}
		case unsure:
			if n.failedTries++; !v.faults.near(e.Since, e.At, path{carrier: byStore}.harms) {
				v.fail(wrong, "%v failed at %s with no fault to explain it: %s", e.note, clock(e), e.Text)
			}
		case audited:
			found[e.Key] = e.Wallet
		default:
			v.fail(wrong, "the deposit of %v became a dead letter at %s: %s", e.note, clock(e), e.Text)
		}
	}
	want := v.addUp(asks, answers)
	for key := range found {
		want[key] = want[key].plus(wallet{})
	}
	for _, key := range slices.Sorted(maps.Keys(want)) {
		if found[key] != want[key] {
			v.fail(loss, "%s: wallet %s has %+v, and the answers say %+v", transferPath, key, found[key], want[key])
		}
	}
	if least := max(40, int(v.length/time.Second)); n.paid < least || n.poisoned == 0 || n.repeats == 0 {
		v.fail(tooLittle, "%s needs %d transfers paid, a failure and a repeat; it has %+v", transferPath, least, *n)
	}
}

// addUp works out each wallet from the answers.
func (v *verdict) addUp(asks []*event, answers map[note]receipt) map[string]wallet {
	type turn struct {
		key    string
		serial int
	}
	n, wallets, turns := &v.transfers, map[string]wallet{}, map[turn]note{}
	for _, e := range asks {
		r, ok := answers[e.note]
		switch {
		case !ok:
			v.fail(loss, "%v has no answer", e.note)
			continue
		case e.poisoned() != (r == receipt{}):
			v.fail(wrong, "%v got %+v", e.note, r)
			continue
		case e.poisoned():
			n.poisoned++
			continue
		case r.Paid:
			n.paid++
			wallets[e.Key] = wallets[e.Key].plus(wallet{Cents: -e.Payment.Cents, Transfers: 1})
			wallets[e.Payment.To] = wallets[e.Payment.To].plus(wallet{Cents: e.Payment.Cents, Deposits: 1})
		default:
			n.refused++
			wallets[e.Key] = wallets[e.Key].plus(wallet{Transfers: 1})
		}
		if other, taken := turns[turn{e.Key, r.Serial}]; taken {
			v.fail(twoOwners, "%v and %v both got the serial %d", other, e.note, r.Serial)
		}
		turns[turn{e.Key, r.Serial}] = e.note
	}
	return wallets
}

func (w wallet) plus(o wallet) wallet {
	return wallet{w.Cents + o.Cents, w.Transfers + o.Transfers, w.Deposits + o.Deposits}
}
