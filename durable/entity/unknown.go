package entity

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
)

// keepUnknown returns a JSON state with the fields that a newer build has saved, and this one lacks. stored is what was
// read, known is what this build made of that, and next is what a command has made of it.
func keepUnknown(stored, known, next []byte) ([]byte, error) {
	if bytes.Equal(known, next) {
		return stored, nil
	}
	var values [3]any
	for i, data := range [][]byte{stored, known, next} {
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.UseNumber()
		if err := decoder.Decode(&values[i]); err != nil {
			return nil, err
		}
	}
	merged, err := merge(values[0], values[1], values[2])
	if err != nil {
		return nil, err
	}
	return json.Marshal(merged)
}

func merge(stored, known, next any) (_ any, err error) {
	if reflect.DeepEqual(known, next) {
		return stored, nil
	} else if !hasUnknown(stored, known) {
		return next, nil
	}
	switch next := next.(type) {
	case map[string]any:
		storedFields, _ := stored.(map[string]any)
		knownFields, _ := known.(map[string]any)
		for name, value := range storedFields {
			_, isKnown := knownFields[name]
			switch _, stays := next[name]; {
			case stays:
				if next[name], err = merge(value, knownFields[name], next[name]); err != nil {
					return nil, err
				}
			case !isKnown && !hasField(next, name):
				next[name] = value
			}
		}
	case []any:
		storedItems, _ := stored.([]any)
		knownItems, _ := known.([]any)
		return next, mergeItems(storedItems, knownItems, next)
	}
	return next, nil
}

// hasField ignores case, as decoding does.
func hasField(object map[string]any, name string) bool {
	for field := range object {
		if strings.EqualFold(field, name) {
			return true
		}
	}
	return false
}

var errAmbiguous = fmt.Errorf("%w: a newer build has added fields to the items of a list, and this one cannot tell which items its command has changed; start the newer build", ErrUnreadable)

// mergeItems gives each item that is unchanged what it had. Items may have been added or removed, but a
// list that has had both could also have had an item edited, whose unknown fields would then be lost.
func mergeItems(stored, known, next []any) error {
	if len(stored) != len(known) {
		return errAmbiguous
	}
	isUsed, hasNew := make([]bool, len(known)), false
	from := 0 // order mostly holds, so the search starts after the last match
	for i, item := range next {
		found := -1
		for n := 0; n < len(known) && found < 0; n++ {
			if at := (from + n) % len(known); !isUsed[at] && reflect.DeepEqual(known[at], item) {
				found = at
			}
		}
		if hasNew = hasNew || found < 0; found >= 0 {
			next[i], isUsed[found], from = stored[found], true, found+1
		}
	}
	for i := range known {
		if hasNew && !isUsed[i] && hasUnknown(stored[i], known[i]) {
			return errAmbiguous
		}
	}
	return nil
}

// hasUnknown reports whether stored has a field, at any depth, that known lacks.
func hasUnknown(stored, known any) bool {
	switch stored := stored.(type) {
	case map[string]any:
		fields, _ := known.(map[string]any)
		for name, value := range stored {
			if field, isKnown := fields[name]; !isKnown || hasUnknown(value, field) {
				return true
			}
		}
	case []any:
		items, _ := known.([]any)
		for i, item := range stored {
			if i >= len(items) || hasUnknown(item, items[i]) {
				return true
			}
		}
	}
	return false
}
