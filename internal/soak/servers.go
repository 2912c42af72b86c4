//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"net/url"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/internal/pgtest"
)

// servers are the store's database and the broker.
type servers struct {
	pg       *pgtest.Server
	database *url.URL
	store    *durable.Store
	nats     *server.Server
}

// start leaves what it has started to close, even if it fails.
func (s *servers) start(ctx context.Context, dir string) (err error) {
	if s.pg, err = pgtest.New(); err != nil {
		return err
	}
	address, err := s.pg.NewDatabase()
	if err != nil {
		return err
	}
	if s.database, err = url.Parse(address); err != nil {
		return err
	}
	if s.store, err = postgres.Open(ctx, address); err != nil {
		return err
	}
	if _, err := s.store.DB().ExecContext(ctx, "CREATE TABLE history (event TEXT); "+createCounters); err != nil {
		return err
	}
	s.nats, err = server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: dir, NoSigs: true})
	if err != nil {
		return err
	}
	if s.nats.Start(); !s.nats.ReadyForConnections(time.Minute) {
		return errors.New("NATS did not start")
	}
	return nil
}

func (s *servers) close() {
	if s.nats != nil {
		s.nats.Shutdown()
		s.nats.WaitForShutdown()
	}
	if s.store != nil {
		_ = s.store.Close()
	}
	if s.pg != nil {
		s.pg.Close()
	}
}

// backlog counts the messages that the store and the broker have yet to see settled.
func (s *servers) backlog(ctx context.Context) (n int, err error) {
	if err := s.store.DB().QueryRowContext(ctx, "SELECT count(*) FROM mailroom_messages").Scan(&n); err != nil {
		return 0, err
	}
	info, err := s.nats.Jsz(&server.JSzOptions{Accounts: true, Streams: true, Consumer: true})
	if err != nil {
		return 0, err
	}
	for _, account := range info.AccountDetails {
		for _, stream := range account.Streams {
			for _, consumer := range stream.Consumer {
				n += int(consumer.NumPending) + consumer.NumAckPending
			}
		}
	}
	return n, nil
}

// collect adds to h what the workers' transactions committed, and the stored dead letters.
func (s *servers) collect(ctx context.Context, h *history) error {
	rows, err := s.store.DB().QueryContext(ctx, "SELECT event FROM history")
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		var line []byte
		var e event
		if err := errors.Join(rows.Scan(&line), json.Unmarshal(line, &e)); err != nil {
			return err
		}
		h.add(e)
	}
	sys, err := actors.NewSystem(durable.WithStore(s.store))
	if err != nil {
		return err
	}
	defer sys.Close()
	letters, err := sys.DeadLetters().List(ctx, actors.Filter{})
	for _, l := range letters {
		h.add(letterEvent(dead, l))
	}
	return errors.Join(err, rows.Err())
}
