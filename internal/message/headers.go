package message

import "slices"

// Header is text that travels with a message.
type Header struct{ Name, Value string }

// Headers is a list, since a message has few and most are never read. Of two with one name, the later counts.
type Headers []Header

// Get returns the value of a header, or "".
func (list Headers) Get(name string) string {
	for _, h := range slices.Backward(list) {
		if h.Name == name {
			return h.Value
		}
	}
	return ""
}

// Set adds or replaces a header. With Get and Keys, it lets a propagator use the list.
func (list *Headers) Set(name, value string) {
	*list = append(slices.DeleteFunc(*list, func(h Header) bool { return h.Name == name }), Header{name, value})
}

// Keys returns the names.
func (list Headers) Keys() (names []string) {
	for _, h := range list {
		names = append(names, h.Name)
	}
	return names
}

// HeadersOf is the inverse of [Headers.Map].
func HeadersOf(headers map[string]string) Headers {
	if len(headers) == 0 {
		return nil
	}
	list := make(Headers, 0, len(headers))
	for name, value := range headers {
		list = append(list, Header{name, value})
	}
	return list
}

// Map returns a new map, or nil if there are no headers.
func (list Headers) Map() map[string]string {
	if len(list) == 0 {
		return nil
	}
	headers := make(map[string]string, len(list))
	for _, h := range list {
		headers[h.Name] = h.Value
	}
	return headers
}
