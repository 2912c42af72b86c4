package rate

import (
	"fmt"
	"time"

	"github.com/mailroom/mailroom/internal/clock"
)

// Debounce ends a burst once it has been Quiet for so long, or AtMost after it began.
type Debounce struct{ Quiet, AtMost time.Duration }

// Check reports times that make no sense.
func (d Debounce) Check() error {
	if d.Quiet <= 0 || d.AtMost < d.Quiet {
		return fmt.Errorf("Debounce(key, %v, %v): give a positive quiet time, and an atMost that is no shorter", d.Quiet, d.AtMost)
	}
	return nil
}

// Due returns the end of a burst whose first and last messages came at these times.
func (d Debounce) Due(first, last clock.Time) clock.Time {
	return min(last.Add(d.Quiet), first.Add(d.AtMost))
}
