package roster

import (
	"context"
	"slices"
)

// Try records that this node is about to run a message alone, and returns how many nodes
// have died doing so. Call end once the message is settled or has been given back; it does not block.
func (r *Roster) Try(ctx context.Context, message string) (deaths int, end func(settled bool), err error) {
	var serial string
	var earlier []string
	err = r.inTurn(ctx, func(ctx context.Context) (err error) {
		if err := r.read(ctx); err != nil {
			return err
		}
		ended := r.endedTrials()
		for _, e := range r.Latest().entries {
			if e.Trial == message && !slices.Contains(ended, e.serial) {
				earlier = append(earlier, e.serial)
			}
		}
		serial, err = r.put(ctx, entry{Trial: message})
		return err
	})
	return len(earlier), func(settled bool) {
		if settled {
			r.end(serial, earlier...)
		} else {
			r.end(serial)
		}
		r.Changed()
	}, err
}

// end makes an entry of this node, if there is one, due to be deleted, and others with it.
func (r *Roster) end(serial string, others ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if serial != "" && len(r.ended) < maxTrials {
		r.ended = append(append(r.ended, serial), others...)
	}
}

// DeleteEnded returns once no other node can read a trial that this one has ended.
func (r *Roster) DeleteEnded(ctx context.Context) error {
	return r.inTurn(ctx, func(ctx context.Context) error { return r.delete(ctx, r.endedTrials()) })
}

// endedTrials returns the entries that are due to be deleted.
func (r *Roster) endedTrials() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.ended)
}

func (r *Roster) forgetTrials(deleted []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended = slices.DeleteFunc(r.ended, func(serial string) bool { return slices.Contains(deleted, serial) })
}
