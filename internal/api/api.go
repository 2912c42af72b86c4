// Package api is the console's JSON API, which its pages and the command line share.
//
// Paths are relative to where the console is mounted. A client sends its token as
// "Authorization: Bearer". Every call takes the query parameter "node", the name of
// another node of the cluster, which then answers in place of this one. A POST has a
// JSON body. A failure is an Error: 400 for bad input, 403 from a read-only console,
// 404 for a name that nothing has, 422 for a handler's own failure, 504 for a wait that
// ran out, and 502 or 503 for the rest. A request that is not admitted gets 401, and a
// change from another origin 403, with no body.
package api

import (
	"bytes"
	"encoding/json"
	"time"

	"github.com/mailroom/mailroom/internal/inspect"
)

// The calls, each with its parameters or body, and its answer.
const (
	PathAbout    = "api/about"        // GET: About, always of the node that serves the console
	PathNode     = "api/node"         // GET: Node, with only what it knows of itself
	PathNodes    = "api/nodes"        // GET: []Node
	PathActors   = "api/actors"       // GET parent, q, sort, offset, limit, history=false: Actors
	PathPause    = "api/pause"        // POST Name: Actor
	PathResume   = "api/resume"       // POST Name: Actor
	PathDead     = "api/dead"         // GET the fields of Selection, after, limit: Letters, with no payloads or stacks
	PathGroups   = "api/dead/groups"  // GET actor: Groups
	PathLetter   = "api/dead/letter"  // GET serial: Letter
	PathReplay   = "api/dead/replay"  // POST Selection: Count
	PathDiscard  = "api/dead/discard" // POST Selection: Count
	PathStored   = "api/stored"       // GET: inspect.Store
	PathTypes    = "api/types"        // GET: []Type
	PathPublish  = "api/publish"      // POST Message: Reply
	PathSend     = "api/send"         // POST Message: Reply
	PathRequest  = "api/request"      // POST Message: Reply
	PathAsyncAPI = "api/asyncapi"     // GET: the document
)

// The limits of a call.
const (
	MaxBody = 8 << 20   // in bytes
	MaxPage = 1000      // the largest "limit"
	MaxWait = time.Hour // for a Message
)

// Marshal leaves <, > and & as they are. Its JSON is read by people and is never
// part of a page, and escapes could make a body six times its size.
func Marshal(value any) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return out.Bytes(), err
}

// Error is the body of a failure.
type Error struct {
	Error string `json:"error"`
}

// About is the console itself.
type About struct {
	Node     string `json:"node"`
	ReadOnly bool   `json:"readOnly"`
}

// Ledger is actors.Stats.
type Ledger struct {
	Accepted int64 `json:"accepted"`
	Handled  int64 `json:"handled"`
	Failed   int64 `json:"failed"`
	Dropped  int64 `json:"dropped"`
	Dead     int64 `json:"dead"`
	Released int64 `json:"released"`
	Pending  int64 `json:"pending"`
}

// Node is a member of the cluster, or the one system that there is.
type Node struct {
	inspect.Member
	Self bool `json:"self"`
	// These are set if it has answered:
	Answered bool   `json:"answered"`
	Problem  string `json:"problem,omitempty"` // why it has not, or is not healthy
	Actors   int    `json:"actors"`
	Ledger   Ledger `json:"ledger"`
}

// The values of "sort". With "parent", which may be empty for the top, only its children
// are listed. "q" is a part of the name.
const (
	SortBacklog = "backlog" // the default: by depth, then by rate, then by name
	SortName    = "name"
)

// Actors is one page.
type Actors struct {
	Node   string  `json:"node"`
	Total  int     `json:"total"` // that match
	Actors []Actor `json:"actors"`
}

// Actor is actors.ActorInfo, with its recent past.
type Actor struct {
	Name     string `json:"name"`
	Kind     string `json:"kind"`
	Type     string `json:"type"`
	Ledger   Ledger `json:"ledger"`
	Capacity int    `json:"capacity"`
	Running  int    `json:"running"`
	Later    int    `json:"later"`
	Senders  int    `json:"senders"`
	Children int    `json:"children"`
	Restarts int64  `json:"restarts"`
	Parked   int    `json:"parked"`
	Paused   bool   `json:"paused"`
	Draining bool   `json:"draining"`

	OldestSeconds  float64 `json:"oldestSeconds"`
	Waiting        string  `json:"waiting,omitempty"`
	WaitingLimit   string  `json:"waitingLimit,omitempty"`
	WaitingKey     string  `json:"waitingKey,omitempty"`
	WaitingSeconds float64 `json:"waitingSeconds,omitempty"`

	History []Sample `json:"history"` // the oldest first; empty until it has been watched
}

// Sample is an actor at one time. Rates are messages a second since the sample before.
type Sample struct {
	Depth int64   `json:"depth"`
	In    float64 `json:"in"`
	Out   float64 `json:"out"`
	Dead  float64 `json:"dead"`
}

// Name names an actor.
type Name struct {
	Name string `json:"name"`
}

// Selection picks the dead letters that match all its fields. A change needs one of them, or All.
type Selection struct {
	Serial string `json:"serial,omitempty"`
	Actor  string `json:"actor,omitempty"`
	Group  string `json:"group,omitempty"` // a Group's ID
	ID     string `json:"id,omitempty"`
	Key    string `json:"key,omitempty"`
	All    bool   `json:"all,omitempty"`
}

// Count is how many letters were replayed or discarded. Error is set if the rest could not be.
type Count struct {
	Count int    `json:"count"`
	Error string `json:"error,omitempty"`
}

// Groups is the dead letters by actor and error, the largest first.
type Groups struct {
	Groups []Group `json:"groups"`
	Total  int     `json:"total"`
	More   bool    `json:"more"` // there are letters that were not counted
}

// Group is the letters of one actor whose errors differ only in their numbers, IDs and quoted parts.
type Group struct {
	ID     string    `json:"id"`
	Actor  string    `json:"actor"`
	Error  string    `json:"error"` // the first line of the latest
	Count  int       `json:"count"`
	Latest time.Time `json:"latest"`
}

// Letters is one page, the oldest first.
type Letters struct {
	Letters []Letter `json:"letters"`
	Next    string   `json:"next,omitempty"` // the "after" of the next page
	// Partial says that a search by group ran out of time. The page may be short or empty, and Next goes on.
	Partial bool `json:"partial,omitempty"`
}

// Letter is a dead letter.
type Letter struct {
	Serial   string            `json:"serial"`
	Actor    string            `json:"actor"`
	Group    string            `json:"group"`
	Type     string            `json:"type"`
	ID       string            `json:"id"`
	Key      string            `json:"key,omitempty"`
	Sender   string            `json:"sender,omitempty"`
	Error    string            `json:"error"` // in a list, its first line
	Attempts int               `json:"attempts"`
	Time     time.Time         `json:"time"`
	Parked   bool              `json:"parked"`
	Headers  map[string]string `json:"headers,omitempty"`
	Payload  string            `json:"payload,omitempty"` // JSON if it can be, and otherwise text or a hex dump
	Cut      bool              `json:"cut,omitempty"`     // the payload is only its start
	Stack    string            `json:"stack,omitempty"`
	Errors   []string          `json:"errors,omitempty"` // of each attempt
}

// Type is a type of message that can be sent.
type Type struct {
	Name        string   `json:"name"`
	Handler     string   `json:"handler,omitempty"`
	Subscribers []string `json:"subscribers,omitempty"`
}

// Message is one to send. Its Body is JSON, or protobuf's JSON for a protobuf type.
type Message struct {
	Type    string            `json:"type"`
	Body    json.RawMessage   `json:"body"`
	ID      string            `json:"id,omitempty"`
	Key     string            `json:"key,omitempty"`
	To      string            `json:"to,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
	Confirm bool              `json:"confirm,omitempty"`
	// Seconds limits the wait. The default is 10.
	Seconds float64 `json:"seconds,omitempty"`
}

// Reply is the answer to a Message.
type Reply struct {
	Reply json.RawMessage `json:"reply,omitempty"` // of a request
}
