package actors

import (
	"reflect"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// protoType does what transport.Protobuf does, but sooner, since it is for one type.
type protoType struct {
	message reflect.Type // the struct
	options proto.MarshalOptions
}

// newProtoType takes a type that transport.Protobuf has checked.
func newProtoType(typ reflect.Type) *protoType {
	descriptor := reflect.New(typ.Elem()).Interface().(proto.Message).ProtoReflect().Descriptor() //nolint:forcetypeassert // checked
	return &protoType{typ.Elem(), proto.MarshalOptions{AllowPartial: !mayRequire(descriptor, map[protoreflect.FullName]bool{})}}
}

// mayRequire reports whether a message can have a required field at any depth. If not, there is no need to look for unset ones.
func mayRequire(d protoreflect.MessageDescriptor, seen map[protoreflect.FullName]bool) bool {
	if d == nil || seen[d.FullName()] {
		return false
	}
	seen[d.FullName()] = true
	for i := range d.Fields().Len() {
		if mayRequire(d.Fields().Get(i).Message(), seen) {
			return true
		}
	}
	return d.RequiredNumbers().Len() > 0 || d.ExtensionRanges().Len() > 0
}

func (p *protoType) decode(body []byte) (any, error) {
	made := reflect.New(p.message).Interface()
	return made, proto.UnmarshalOptions{Merge: true}.Unmarshal(body, made.(proto.Message)) //nolint:forcetypeassert // checked
}
