package durable

import "time"

// micros is a time by the store's clock.
type micros = int64

func after(t micros, d time.Duration) micros { return t + d.Microseconds() }

// storeClock turns the store's times into this process's. Each reading is late by its own delay, so
// one serves for a while: otherwise the rows of two claims could swap as they wait out a mailbox's Delay.
type storeClock struct {
	there micros
	here  time.Time

	latest     micros // that it has turned, and what that became
	latestHere time.Time
}

func (c *storeClock) localTime(t, now micros) time.Time {
	const tolerance = 100 * time.Millisecond
	convert := func(t micros) time.Time { return c.here.Add(time.Duration(t-c.there) * time.Microsecond) }
	if c.here.IsZero() || time.Since(convert(now)).Abs() > tolerance {
		c.there, c.here = now, time.Now()
	}
	local := convert(t)
	if t >= c.latest {
		if local.Before(c.latestHere) { // by a new reading
			local = c.latestHere
		}
		c.latest, c.latestHere = t, local
	}
	return local
}
