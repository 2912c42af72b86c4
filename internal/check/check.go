// Package check holds the assertions that the project's tests share.
package check

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// OK ends the test if err is not nil.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("unexpected error: %v", err)
	}
}

// Must returns v, and panics if err is not nil.
func Must[V any](v V, err error) V {
	if err != nil {
		panic(err)
	}
	return v
}

// Err returns the error of a call that also returns a value.
func Err[V any](_ V, err error) error { return err }

// Equal fails the test unless got deeply equals want.
func Equal[V any](t testing.TB, got, want V) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// True fails the test unless ok.
func True(t testing.TB, ok bool, format string, args ...any) {
	t.Helper()
	if !ok {
		t.Errorf(format, args...)
	}
}

// Is fails the test unless err matches every target.
func Is(t testing.TB, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("got error %v, want one that matches %v", err, target)
		}
	}
}

// Says fails the test unless the text of err holds every part.
func Says(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one that says %q", err, part)
		}
	}
}

// Log is a list that goroutines can add to.
type Log[V any] struct {
	mu    sync.Mutex
	items []V
}

// Add appends v, and returns the new length.
func (l *Log[V]) Add(v V) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.items = append(l.items, v)
	return len(l.items)
}

// All returns a copy of the list.
func (l *Log[V]) All() []V {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.items)
}

// Len returns the length of the list.
func (l *Log[V]) Len() int { return len(l.All()) }

// Closed reports whether a channel on which nothing is sent is closed, and does not wait.
func Closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// Await ends the test unless cond comes true within a minute. It polls, so it is for
// tests whose sockets or processes keep a synctest clock from moving.
func Await(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for limit := time.Now().Add(time.Minute); !cond(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}
