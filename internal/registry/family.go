package registry

import (
	"reflect"
	"sync/atomic"

	"github.com/mailroom/mailroom/internal/sentinel"
)

// family is the types that differ only in their stars, such as T and *T.
type family struct {
	carried atomic.Pointer[Settings] // of one that goes to a store or broker, if any does
}

func (r *Registry) familyOf(typ reflect.Type) *family {
	for typ.Kind() == reflect.Pointer && typ.Name() == "" { // one with a name may point to itself
		typ = typ.Elem()
	}
	found, _ := r.families.LoadOrStore(typ, new(family))
	return found.(*family) //nolint:forcetypeassert // see families
}

// review brings a family up to date. It needs the lock.
func (r *Registry) review(f *family) {
	var carried *Settings
	for _, t := range r.wireNames {
		if s := t.Settings(); t.family == f && s != nil && (s.Via != nil || len(s.AlsoTo) > 0) {
			carried = s
		}
	}
	f.carried.Store(carried)
}

// CheckStars refuses a *T that is not registered where T goes to a store or broker, and the reverse.
// An interface takes both, so nothing else would show that the message had not been kept.
func (t *Type) CheckStars() error {
	if carried := t.family.carried.Load(); carried != nil {
		return t.checkBeside(carried)
	}
	return nil
}

func (t *Type) checkBeside(carried *Settings) error {
	if t.Settings() != nil {
		return nil
	}
	return sentinel.Invalidf("a %v would skip the store or broker that is registered for %v; send that, or Register %[1]v too", t.Go, carried.Go)
}
