package transport

import (
	"encoding/json"
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"
)

// Codec turns messages into bytes and back. It must be safe for concurrent use.
type Codec interface {
	// ContentType names the encoding. A message with another is not decoded.
	ContentType() string
	// Check reports a type whose values would not come back whole.
	Check(typ reflect.Type) error
	Marshal(value any) ([]byte, error)
	// Unmarshal fills in what pointer points to. It must not keep data.
	Unmarshal(data []byte, pointer any) error
}

// CodecFor returns a type's default codec: [Protobuf] for a proto.Message, else [JSON].
func CodecFor(typ reflect.Type) Codec {
	if (Protobuf{}).Check(typ) == nil {
		return Protobuf{}
	}
	return JSON{}
}

// NameOf returns a type's default wire name: its protobuf name, or else its Go
// name with the package's path.
func NameOf(typ reflect.Type) string {
	if m, ok := reflect.Zero(typ).Interface().(proto.Message); ok && (Protobuf{}).Check(typ) == nil {
		return string(m.ProtoReflect().Descriptor().FullName())
	}
	switch {
	case typ.PkgPath() != "":
		return typ.PkgPath() + "." + typ.Name()
	case typ.Kind() == reflect.Pointer:
		return "*" + NameOf(typ.Elem())
	}
	return typ.String()
}

// Protobuf is the codec of pointers to generated protobuf messages.
type Protobuf struct{}

// ContentType implements [Codec].
func (Protobuf) ContentType() string { return "application/protobuf" }

// Check implements [Codec].
func (Protobuf) Check(typ reflect.Type) error {
	if typ.Kind() == reflect.Pointer && typ.Implements(reflect.TypeFor[proto.Message]()) && typ.Elem().Kind() == reflect.Struct {
		if _, generated := typ.Elem().FieldByName("unknownFields"); generated && !embeds(typ.Elem()) {
			return nil
		}
	}
	return fmt.Errorf("%v is not a pointer to a generated protobuf message", typ)
}

// embeds tells a struct that only borrows a message's methods from a message.
func embeds(typ reflect.Type) bool {
	for field := range typ.Fields() {
		if field.Anonymous {
			return true
		}
	}
	return false
}

// Marshal implements [Codec].
func (p Protobuf) Marshal(value any) ([]byte, error) { return p.Append(nil, value) }

// Append is Marshal that adds to data.
func (Protobuf) Append(data []byte, value any) ([]byte, error) {
	m, ok := value.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", value)
	}
	return proto.MarshalOptions{}.MarshalAppend(data, m)
}

// Unmarshal implements [Codec]. pointer is an empty message, or points to a variable that is given a new one.
func (Protobuf) Unmarshal(data []byte, pointer any) error {
	m, ok := pointer.(proto.Message)
	if !ok {
		target := reflect.ValueOf(pointer).Elem()
		made := reflect.New(target.Type().Elem())
		if m, ok = made.Interface().(proto.Message); !ok {
			return fmt.Errorf("%v is not a protobuf message", target.Type())
		}
		target.Set(made)
	}
	return proto.UnmarshalOptions{Merge: true}.Unmarshal(data, m) // it is new, and needs no reset
}

// JSON is the codec of encoding/json. Fields that the receiver does not know are ignored.
// A string that is not UTF-8 is an error, where encoding/json would change it.
type JSON struct{}

// ContentType implements [Codec].
func (JSON) ContentType() string { return "application/json" }

// Check implements [Codec]. A field tagged `json:"-"` is left out on purpose, and passes.
func (JSON) Check(typ reflect.Type) error {
	return checkJSON(spot{typ, true}, typ.String(), map[spot]bool{})
}

// Marshal implements [Codec].
func (JSON) Marshal(value any) ([]byte, error) {
	if value == nil {
		return json.Marshal(nil)
	}
	// Through a pointer, or a marshaler with a pointer receiver would be passed over.
	pointer := reflect.New(reflect.TypeOf(value))
	pointer.Elem().Set(reflect.ValueOf(value))
	data, err := json.Marshal(pointer.Interface())
	if err == nil {
		err = checkWritten(pointer, data)
	}
	if err != nil {
		return nil, err
	}
	return data, nil
}

// Unmarshal implements [Codec].
func (JSON) Unmarshal(data []byte, pointer any) error {
	if err := json.Unmarshal(data, pointer); err != nil {
		return err
	}
	return checkRead(reflect.ValueOf(pointer), data)
}
