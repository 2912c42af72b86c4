package durable

import (
	"context"
	"fmt"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/entitystore"
	"github.com/mailroom/mailroom/internal/wire"
)

// Entities is the store as package entity uses it. It fails unless the store is sys's.
func (s *Store) Entities(sys *actors.System) (entitystore.Store, error) {
	if err := s.checkSystem(sys); err != nil {
		return nil, err
	}
	return entityStore{s}, nil
}

type entityStore struct{ *Store }

func (s entityStore) Keep(name string, revision int) (undo func(), err error) {
	set := &entitySet{name, revision}
	if !storable(name) {
		return nil, invalidf("the name of a set of entities must be 1 to 500 bytes of text")
	} else if _, isTaken := s.entitySets.LoadOrStore(name, set); isTaken {
		return nil, fmt.Errorf("%w: entities named %q are starting", actors.ErrNameTaken, name)
	}
	return func() { s.entitySets.Delete(name) }, nil
}

func stateOf(record *wire.Entity) *entitystore.State {
	if record == nil {
		return nil
	}
	return &entitystore.State{Key: string(record.GetKey()), Revision: int(record.GetRevision()), Body: record.GetState()}
}

func (s entityStore) Read(ctx context.Context, name, key string) (*entitystore.State, error) {
	var data []byte
	err := s.read(ctx, `SELECT entity FROM @entities WHERE name = ? AND entity_key = ?`, []any{name, append([]byte{}, key...)}, func(scan scanner) { scan(&data) })
	if err != nil {
		return nil, err
	}
	c := loadCell(data)
	return stateOf(c.record), c.damaged
}

func (s entityStore) List(ctx context.Context, name, after string, limit int) (states []entitystore.State, err error) {
	var damaged error
	err = s.read(ctx, `SELECT entity_key, entity FROM @entities WHERE name = ? AND entity_key > ? ORDER BY entity_key LIMIT ?`,
		[]any{name, append([]byte{}, after...), limit}, func(scan scanner) {
			var key, data []byte
			scan(&key, &data)
			if c := loadCell(data); c.record != nil && c.damaged == nil {
				states = append(states, *stateOf(c.record))
			} else if damaged == nil {
				damaged = invalidf("the entity %q of %q is damaged", key, name)
			}
		})
	if err == nil {
		err = damaged
	}
	return states, err
}
