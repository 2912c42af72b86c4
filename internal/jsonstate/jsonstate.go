// Package jsonstate saves a state that a build with more fields has stored, and keeps those fields.
//
// It compares three texts: the stored one, the known one (which is what this build makes
// of that), and the changed one (which is what its handler left).
package jsonstate

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/mailroom/mailroom/transport"
)

// Decode fills in the zero S that state points to. If it reports that stored has fields which S lacks, save the state through [KeepUnknown].
func Decode[S any](stored []byte, state *S) (hasMore bool, err error) {
	strict := json.NewDecoder(bytes.NewReader(stored))
	if strict.DisallowUnknownFields(); strict.Decode(state) == nil && strict.InputOffset() == int64(len(stored)) {
		return false, nil
	}
	*state = *new(S)
	return true, json.Unmarshal(stored, state)
}

// KeepUnknown returns changed, with the fields of stored that S lacks. It fails if it cannot tell where those belong.
func KeepUnknown[S any](stored, changed []byte) ([]byte, error) {
	known, err := asKnown[S](stored)
	if err != nil || bytes.Equal(known, changed) {
		return stored, err
	}
	var trees [3]any
	for i, text := range [][]byte{stored, known, changed} {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		if err := decoder.Decode(&trees[i]); err != nil {
			return nil, err
		}
	}
	tree, err := mergeUnknown("State", reflect.TypeFor[S](), trees[0], trees[1], trees[2])
	if err != nil {
		return nil, err
	}
	merged, err := json.Marshal(tree)
	if err != nil {
		return nil, err
	}
	// An UnmarshalJSON may read an old field that it never writes, which must not undo the change.
	got, _ := asKnown[S](merged)
	want, err := asKnown[S](changed)
	if err != nil || !bytes.Equal(got, want) {
		return changed, nil //nolint:nilerr // the next step reports a state that cannot be read
	}
	return merged, nil
}

// asKnown returns what is left of a state once it has been through an S.
func asKnown[S any](text []byte) ([]byte, error) {
	var state S
	if err := json.Unmarshal(text, &state); err != nil {
		return nil, err
	}
	return transport.JSON{}.Marshal(&state)
}

// isUnknown reports whether a stored field holds something that the known object has no place for.
func isUnknown(name string, value any, known map[string]any) bool {
	if _, has := known[name]; has || value == nil {
		return false
	}
	return !slices.ContainsFunc(slices.Collect(maps.Keys(known)), func(other string) bool { return strings.EqualFold(name, other) })
}

func hasUnknown(stored, known any) bool {
	switch stored := stored.(type) {
	case map[string]any:
		known, isObject := known.(map[string]any)
		for name, value := range stored {
			if isObject && (isUnknown(name, value, known) || hasUnknown(value, known[name])) {
				return true
			}
		}
	case []any:
		known, _ := known.([]any)
		for i := range min(len(stored), len(known)) {
			if hasUnknown(stored[i], known[i]) {
				return true
			}
		}
	}
	return false
}

func mergeUnknown(path string, typ reflect.Type, stored, known, changed any) (any, error) {
	if !hasUnknown(stored, known) {
		return changed, nil
	} else if reflect.DeepEqual(known, changed) {
		return stored, nil
	}
	switch changed := changed.(type) {
	case map[string]any:
		stored, _ := stored.(map[string]any)
		known, _ := known.(map[string]any)
		return changed, mergeObject(path, typ, stored, known, changed)
	case []any:
		stored, _ := stored.([]any)
		known, _ := known.([]any)
		return changed, mergeList(path, stored, known, changed)
	}
	return changed, nil // the handler has removed the whole
}

func mergeObject(path string, typ reflect.Type, stored, known, changed map[string]any) (err error) {
	for name, value := range stored {
		inner, isAlwaysThere := member(typ, name)
		before, had := known[name]
		now, has := changed[name]
		switch {
		case !has && isUnknown(name, value, known):
			changed[name] = value
			continue
		case isAlwaysThere && has && !had: // omitzero had left it out
			before = map[string]any{}
		case isAlwaysThere && !has && hasUnknown(value, before): // and here it has
			now = map[string]any{}
		case !has:
			continue
		}
		if changed[name], err = mergeUnknown(path+"."+name, inner, value, before, now); err != nil {
			return err
		}
	}
	return nil
}

// member returns the type behind a name in the object of a type, and whether that is a struct which no handler can remove. Either type may be nil.
func member(object reflect.Type, name string) (typ reflect.Type, isAlwaysThere bool) {
	switch {
	case object == nil:
	case object.Kind() == reflect.Pointer:
		return member(object.Elem(), name)
	case object.Kind() == reflect.Map:
		return object.Elem(), false
	case object.Kind() == reflect.Struct:
		for _, field := range reflect.VisibleFields(object) {
			if tagged, _, _ := strings.Cut(field.Tag.Get("json"), ","); cmp.Or(tagged, field.Name) == name {
				return field.Type, field.Type.Kind() == reflect.Struct
			}
		}
	}
	return nil, false
}

// mergeList follows each element by its value, so elements can be added, removed or moved.
// One that was edited cannot be told from one that was replaced, and that is an error.
func mergeList(path string, stored, known, changed []any) error {
	text := func(element any) string {
		data, _ := json.Marshal(element) // it came from JSON
		return string(data)
	}
	places := map[string][]int{} // in known, of the elements that have yet to be found
	for i := range min(len(stored), len(known)) {
		key := text(known[i])
		places[key] = append(places[key], i)
	}
	added, found := false, map[string]any{}
	for i, element := range changed {
		key := text(element)
		if len(places[key]) == 0 {
			added = true
			continue
		}
		changed[i], places[key] = stored[places[key][0]], places[key][1:]
		found[key] = changed[i]
	}
	for key, missing := range places {
		for _, i := range missing {
			twin, hasTwin := found[key]
			if added && hasUnknown(stored[i], known[i]) || hasTwin && !reflect.DeepEqual(twin, stored[i]) {
				return fmt.Errorf("the elements of %s have fields that this build lacks, and its change would drop them; run a build that has those fields", path)
			}
		}
	}
	return nil
}
