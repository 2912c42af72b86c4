package durabletest

import (
	"context"
	"database/sql"
	"encoding/binary"
	"sync"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/permits"
	"github.com/mailroom/mailroom/mailbox"
	"github.com/mailroom/mailroom/transport"
)

// These cases check the promises on which shared limits rest, with no mailbox in between.
func boardCases() []testCase {
	return []testCase{
		{"OfTwoPostsOneSeesTheOther", ofTwoPostsOneSeesTheOther},
		{"SpentPermitsAddUpAndExpire", spentPermitsAddUpAndExpire},
		{"ContestedClaimsAreFound", contestedClaimsAreFound},
		{"DeadNodesClaimsEnd", deadNodesClaimsEnd},
		{"ClaimIsWithdrawnAfterItsSession", claimIsWithdrawnAfterItsSession},
		{"AWithdrawalOutlastsItsCaller", aWithdrawalOutlastsItsCaller},
		{"BoardIsReadBesideTransactions", boardIsReadBesideTransactions},
	}
}

// poster is a board on a node of its own.
type poster struct {
	permits.Board
	w    *world
	node *node
}

func (w *world) poster(opts ...durable.Option) *poster {
	w.Helper()
	n := w.jobNode(opts...)
	boards, isBoards := check.Must(n.store.Listen(w.Context(), transport.Endpoint{Kind: transport.Handler, Name: "limits"}, nil)).(permits.Boards)
	check.True(w.T, isBoards, "the store has no boards")
	p := &poster{boards.NewBoard(func() {}), w, n}
	w.await("a term", func() bool { return p.Term() != nil })
	return p
}

func (p *poster) post(claims ...permits.Claim) {
	p.w.Helper()
	check.OK(p.w.T, p.Post(p.w.Context(), p.Term(), claims))
}

func (p *poster) read(ids ...permits.ID) map[permits.ID]permits.Standing {
	return check.Must(p.Read(p.w.Context(), ids)).Standings
}

func limitID(n int) (id permits.ID) {
	binary.PutVarint(id[:], int64(n))
	return id
}

func ofTwoPostsOneSeesTheOther(w *world) {
	posters := []*poster{w.poster(), w.poster()}
	for round := range 30 {
		id := limitID(round)
		var seen check.Log[permits.Rival]
		var both sync.WaitGroup
		for _, p := range posters {
			both.Go(func() {
				check.Equal(w.T, p.Post(w.Context(), p.Term(), []permits.Claim{{ID: id, Held: 2, Needs: 3}}), nil)
				for _, rival := range p.read(id)[id].Rivals {
					seen.Add(rival)
				}
			})
		}
		both.Wait()
		check.True(w.T, seen.Len() > 0, "neither saw the other's claim")
		check.Equal(w.T, posters[0].read(id)[id].Rivals, []permits.Rival{{Holder: posters[1].Holder(), Held: 2, Needs: 3}})
		posters[1].post(permits.Claim{ID: id})
		check.Equal(w.T, posters[0].read(id)[id], permits.Standing{})
	}
}

func spentPermitsAddUpAndExpire(w *world) {
	const per = permits.Steps * time.Hour
	a, b, long, brief := w.poster(), w.poster(), limitID(1), limitID(2)
	begin := time.Now()
	for range 5 {
		for _, p := range []*poster{a, b} {
			p.post(permits.Claim{ID: long, Per: per, Spent: []permits.Spent{{Count: 1, FreeIn: time.Hour}, {Count: 2, FreeIn: time.Hour}, {Count: 4, FreeIn: per}}})
		}
	}
	got := a.read(long)[long]
	check.Equal(w.T, got.Spent, 70)
	check.True(w.T, got.FreeIn >= time.Hour-time.Since(begin) && got.FreeIn <= 2*time.Hour, "the first is free in %v", got.FreeIn)
	rows := w.countRows(a.node, "spent")
	check.True(w.T, rows <= 8, "two times of two holders take %d rows", rows) // the hour may turn meanwhile

	const freeIn = 300 * time.Millisecond
	begin = time.Now()
	a.post(permits.Claim{ID: brief, Per: freeIn, Spent: []permits.Spent{{Count: 1, FreeIn: freeIn}}})
	w.await("the permit", func() bool { return b.read(brief)[brief].Spent == 0 })
	check.True(w.T, time.Since(begin) >= freeIn, "it was free after %v", time.Since(begin))
	w.await("its row to go", func() bool { return w.countRows(a.node, "spent") == rows })
}

func contestedClaimsAreFound(w *world) {
	const count = permits.MaxBatch + 10
	quiet, loud := w.poster(), w.poster()
	for _, p := range []*poster{quiet, loud} {
		var claims []permits.Claim
		for n := range count {
			if claims = append(claims, permits.Claim{ID: limitID(n), Held: 1, IsContested: p == loud}); len(claims) == permits.MaxBatch || n == count-1 {
				p.post(claims...)
				claims = nil
			}
		}
		for range 2 {
			p.read()
		}
	}
	check.Equal(w.T, len(loud.read()), 0)
	check.Equal(w.T, len(quiet.read()), permits.MaxBatch)

	// Each is reported until it has been answered.
	for _, want := range []int{permits.MaxBatch, count - permits.MaxBatch, 0} {
		var answers []permits.Claim
		for id, standing := range quiet.read() {
			check.Equal(w.T, standing.Rivals, []permits.Rival{{Holder: loud.Holder(), Held: 1}})
			answers = append(answers, permits.Claim{ID: id, Held: 1, IsContested: true})
		}
		check.Equal(w.T, len(answers), want)
		quiet.post(answers...)
	}

	// That holds too if the other's claim is the older.
	quiet.post(permits.Claim{ID: limitID(0), Held: 1})
	for range 2 {
		check.Equal(w.T, len(quiet.read()), 1)
	}
}

func deadNodesClaimsEnd(w *world) {
	dead, heir := w.poster(durable.Lease(2*time.Second)), w.poster()
	slots, hourly, brief := limitID(1), limitID(2), limitID(3)
	claims := []permits.Claim{{ID: slots, Held: 2}, {ID: hourly, Per: time.Hour, Held: 3, Needs: 4}, {ID: brief, Per: time.Millisecond, Held: 1}}
	w.await("a post within its term", func() bool { return dead.Post(w.Context(), dead.Term(), claims) == nil })
	dead.node.die()
	check.True(w.T, dead.Term() == nil, "a closed store has a term")

	w.await("its slots", func() bool { return heir.read(slots)[slots].Rivals == nil })
	got := heir.read(slots, hourly)
	check.Equal(w.T, got[slots], permits.Standing{})
	check.Equal(w.T, got[hourly], permits.Standing{Spent: 3, FreeIn: got[hourly].FreeIn})
	check.True(w.T, got[hourly].FreeIn > 58*time.Minute, "its permits are free in %v", got[hourly].FreeIn)
	w.await("the brief claim's row to go", func() bool { return w.countRows(heir.node, "permits") == 1 })
}

func claimIsWithdrawnAfterItsSession(w *world) {
	p, id := w.poster(), limitID(1)
	term, claim := p.Term(), permits.Claim{ID: id, Per: time.Hour, Held: 5}
	p.post(claim)
	check.OK(w.T, p.node.Shutdown(w.Context()))
	w.await("the session's end", func() bool { return p.read(id)[id].Spent == 5 })
	check.True(w.T, term.IsOver() && p.Term() == nil, "the term has outlasted its session")

	claim.Spent = []permits.Spent{{Count: 2, FreeIn: time.Hour}}
	check.Is(w.T, p.Post(w.Context(), term, []permits.Claim{claim}), durable.ErrUnavailable)
	check.Equal(w.T, p.read(id)[id].Spent, 5)

	claim.Held = 0
	check.OK(w.T, p.Post(w.Context(), nil, []permits.Claim{claim}))
	check.Equal(w.T, p.read(id)[id].Spent, 2)
	check.Equal(w.T, w.countRows(p.node, "permits"), 0)
}

func boardIsReadBesideTransactions(w *world) {
	p, id := w.poster(durable.Connections(4)), limitID(1)
	n := p.node
	var begun check.Log[int]
	release := make(chan struct{})
	defer close(release)
	w.handleJobs(n, durable.Transactional(n.store, func(_ context.Context, _ *sql.Tx, j job) error {
		begun.Add(j.N)
		<-release
		return nil
	}), actors.WithMailbox(mailbox.Concurrent(8)))
	p.post(permits.Claim{ID: id, Per: time.Hour, Spent: []permits.Spent{{Count: 1, FreeIn: time.Hour}}})
	for range 8 {
		w.sendJob(n, job{}, actors.After(300*time.Millisecond)) // so that no transaction holds up the sends
	}
	w.await("a transaction", func() bool { return begun.Len() > 0 })
	for range 10 {
		check.Equal(w.T, p.read(id)[id].Spent, 1)
	}
}

func aWithdrawalOutlastsItsCaller(w *world) {
	p, other, id := w.poster(), w.poster(), limitID(1)
	p.post(permits.Claim{ID: id, Held: 5})
	check.Equal(w.T, len(other.read(id)[id].Rivals), 1)
	ended, cancel := context.WithCancel(w.Context())
	cancel()
	check.OK(w.T, p.Post(ended, nil, []permits.Claim{{ID: id}}))
	w.await("the claim's end", func() bool { return len(other.read(id)[id].Rivals) == 0 })
}
