//go:build unix

package entity_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/durable"
	"github.com/mailroom/mailroom/durable/entity"
	"github.com/mailroom/mailroom/durable/postgres"
	"github.com/mailroom/mailroom/durable/sqlite"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/pgtest"
)

const (
	branchVariable = "MAILROOM_TEST_BRANCH"
	bankLease      = 3 * time.Second
	branchCount    = 3
	tellersEach    = 4
	accountCount   = 12
	overdraft      = 300 // accounts begin at zero, and may owe this much
)

// account counts its commands too, so that no two errors can cancel out.
type account struct{ Cents, Payments, Credits int }

type (
	payment struct {
		ID, From, To string
		Cents        int
		Later        bool // its credit is sent by a reminder
		Doomed       bool // it does all its work, and then fails
	}
	payout payment
	credit payment
	// slip is the reply to a payment. Serial counts up in each account.
	slip struct {
		Paid   bool
		Serial int
	}
)

var errDoomed = errors.New("doomed")

// paymentOf is a teller's nth payment, in whichever process asks for it.
func paymentOf(seed uint64, teller, n int) payment {
	r := rand.New(rand.NewPCG(seed, uint64(teller)<<32+uint64(n)))
	return payment{
		ID: fmt.Sprint(teller, "-", n), From: strconv.Itoa(r.IntN(accountCount)), To: strconv.Itoa(r.IntN(accountCount)),
		Cents: 1 + r.IntN(overdraft), Later: r.IntN(4) == 0, Doomed: r.IntN(10) == 0,
	}
}

// openAccounts hosts the accounts. It waits for a database that is out of reach.
func openAccounts(t *testing.T, where string) (sys *actors.System, store *durable.Store, set *entity.Set[account]) {
	connect := sqlite.Open
	if strings.HasPrefix(where, "postgres://") {
		connect = postgres.Open
	}
	persist := func(try func() error) {
		eventually(t, "the store", func() bool {
			err := try()
			if !errors.Is(err, durable.ErrUnavailable) {
				check.OK(t, err)
			}
			return err == nil
		})
	}
	persist(func() (err error) {
		store, err = connect(t.Context(), where, durable.Lease(bankLease))
		return err
	})
	sys = check.Must(actors.NewSystem(durable.WithStore(store)))
	t.Cleanup(func() { _, _ = sys.Close(), store.Close() })
	check.OK(t, errors.Join(
		actors.Register[payment](sys, "payment", actors.Via(store), actors.Key(func(c payment) string { return c.From })),
		actors.Register[payout](sys, "payout", actors.Via(store), actors.Key(func(c payout) string { return c.From })),
		actors.Register[credit](sys, "credit", actors.Via(store), actors.Key(func(c credit) string { return c.To })),
		actors.RegisterError(sys, "doomed", errDoomed),
	))
	pay := func(a *account, ctx context.Context, c payment) (s slip, err error) {
		time.Sleep(2 * time.Millisecond) // so that faults find commands running
		a.Payments++
		if s = (slip{a.Cents-c.Cents >= -overdraft, a.Payments}); s.Paid {
			if a.Cents -= c.Cents; c.Later {
				err = entity.Remind(ctx, c.ID, 50*time.Millisecond, payout(c))
			} else {
				err = actors.Send(ctx, sys, credit(c))
			}
		}
		if c.Doomed {
			return s, errDoomed
		}
		return s, err
	}
	persist(func() (err error) {
		set, err = entity.Start(sys, entity.Config{Name: "accounts", Store: store}, entity.Respond(pay),
			entity.Handle(func(_ *account, ctx context.Context, c payout) error { return actors.Send(ctx, sys, credit(c)) }),
			entity.Handle(func(a *account, _ context.Context, c credit) error {
				a.Cents, a.Credits = a.Cents+c.Cents, a.Credits+1
				return nil
			}))
		return err
	})
	return sys, store, set
}

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for limit := time.Now().Add(2 * time.Minute); !cond(); time.Sleep(25 * time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}

// answer is what a teller was told of its Nth payment. A doomed one has the zero slip.
type answer struct {
	N, Tries int
	Slip     slip
}

// tellerBook is a file of answers, which outlives the processes that add to it.
type tellerBook string

func bookOf(dir string, teller int) tellerBook {
	return tellerBook(filepath.Join(dir, fmt.Sprint("teller", teller)))
}

func (b tellerBook) add(a answer) {
	f := check.Must(os.OpenFile(string(b), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))
	check.Must(fmt.Fprintf(f, "\n%s", check.Must(json.Marshal(a)))) // a kill can cut a write that spans two pages
	check.Must(0, f.Close())
}

func (b tellerBook) answers() (list []answer) {
	data, _ := os.ReadFile(string(b)) // absent until its first answer
	for line := range strings.Lines(string(data)) {
		var a answer
		if json.Unmarshal([]byte(line), &a) == nil {
			list = append(list, a)
		}
	}
	return list
}

// next is the number of the first payment that has no answer.
func (b tellerBook) next() (n int) {
	for _, a := range b.answers() {
		n = max(n, a.N+1)
	}
	return n
}

type branchSettings struct {
	Where, Dir string
	Seed       uint64
	Number     int
}

func marked(dir, name string) bool { return check.Err(os.Stat(filepath.Join(dir, name))) == nil }

// TestBranchProcess hosts accounts, and has tellers who ask for payments until the bank closes.
func TestBranchProcess(t *testing.T) {
	var s branchSettings
	if json.Unmarshal([]byte(os.Getenv(branchVariable)), &s) != nil {
		return // another test runs it
	}
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(3)
	}()
	sys, _, _ := openAccounts(t, s.Where)
	var tellers sync.WaitGroup
	for i := range tellersEach {
		tellers.Go(func() {
			teller := s.Number*tellersEach + i
			book := bookOf(s.Dir, teller)
			// The last process may have asked for the next payment, so that must get an answer. The two before it are repeats.
			next := book.next()
			for n := max(0, next-2); n <= next || !marked(s.Dir, "closed"); n++ {
				a := insist(t.Context(), sys, paymentOf(s.Seed, teller, n))
				a.N = n
				book.add(a)
				time.Sleep(5 * time.Millisecond)
			}
		})
	}
	tellers.Wait()
	check.OK(t, os.WriteFile(filepath.Join(s.Dir, fmt.Sprint("done", s.Number)), nil, 0o600))
	select {}
}

// insist asks with one ID until it is told the outcome. Its first tries give up before a lease can run out.
func insist(ctx context.Context, sys *actors.System, p payment) answer {
	for tries := 1; ; tries++ {
		try, cancel := context.WithTimeout(ctx, time.Duration(tries)*bankLease/3)
		s, err := actors.Request[slip](try, sys, p, actors.ID(p.ID))
		cancel()
		switch {
		case err == nil, errors.Is(err, errDoomed):
			return answer{Tries: tries, Slip: s}
		case errors.Is(err, actors.ErrOutcomeUnknown), errors.Is(err, durable.ErrUnavailable), errors.Is(err, context.DeadlineExceeded), diedTooOften(err):
			time.Sleep(20 * time.Millisecond)
		default:
			panic(fmt.Sprintf("payment %s: %v", p.ID, err))
		}
	}
}

// diedTooOften reports whether a command was given up for the deaths of its nodes. On a slow machine, leases run out unprompted.
func diedTooOften(err error) bool { return strings.Contains(err.Error(), "consumers died") }

// branch is one process after another.
type branch struct {
	branchSettings
	t     *testing.T
	line  *dbLine // nil on SQLite
	cmd   *exec.Cmd
	ended chan struct{}
}

func (b *branch) log() string { return filepath.Join(b.Dir, fmt.Sprint("log", b.Number)) }

func (b *branch) start() {
	log := check.Must(os.OpenFile(b.log(), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))
	defer log.Close()
	cmd, ended := exec.CommandContext(b.t.Context(), check.Must(os.Executable()), "-test.run=^TestBranchProcess$", "-test.v"), make(chan struct{})
	cmd.Env = append(os.Environ(), branchVariable+"="+string(check.Must(json.Marshal(b.branchSettings))), "GORACE=halt_on_error=1")
	cmd.Stdout, cmd.Stderr = log, log
	check.Must(cmd.StdinPipe()) // it closes if the parent dies
	check.OK(b.t, cmd.Start())
	go func() {
		_ = cmd.Wait()
		close(ended)
	}()
	b.t.Cleanup(func() { <-ended })
	b.cmd, b.ended = cmd, ended
}

func (b *branch) mustBeAlive() {
	if check.Closed(b.ended) {
		b.t.Fatalf("branch %d ended with %v", b.Number, b.cmd.ProcessState)
	}
}

func (b *branch) kill() {
	b.mustBeAlive()
	check.OK(b.t, b.cmd.Process.Kill())
	<-b.ended
}

// freeze stops the process at a moment when it does not have SQLite's one writer, which the others need to take over.
func (b *branch) freeze() {
	eventually(b.t, "a frozen process", func() bool {
		check.OK(b.t, b.cmd.Process.Signal(syscall.SIGSTOP))
		var status syscall.WaitStatus
		if _, err := syscall.Wait4(b.cmd.Process.Pid, &status, syscall.WUNTRACED, nil); err == nil && (b.line != nil || holdWriter(b.Where, 0)) {
			return true
		}
		b.thaw()
		return false
	})
}

func (b *branch) thaw() { check.OK(b.t, b.cmd.Process.Signal(syscall.SIGCONT)) }

// holdWriter keeps SQLite's one writer for a time, if it can get that.
func holdWriter(file string, d time.Duration) bool {
	db := check.Must(sql.Open("sqlite", file))
	defer db.Close() // which rolls back
	if _, err := db.ExecContext(context.Background(), `PRAGMA busy_timeout = 100; BEGIN IMMEDIATE`); err != nil {
		return false
	}
	time.Sleep(d)
	return true
}

// awaitAnswers waits until each teller of some branches has had more answers.
func awaitAnswers(t *testing.T, after string, branches []*branch) {
	t.Helper()
	goals := map[tellerBook]int{}
	for _, b := range branches {
		for i := range tellersEach {
			book := bookOf(b.Dir, b.Number*tellersEach+i)
			goals[book] = book.next() + 3
		}
	}
	for book, goal := range goals {
		eventually(t, "answers after "+after, func() bool {
			for _, b := range branches {
				b.mustBeAlive()
			}
			return book.next() >= goal
		})
	}
}

// dbLine is a proxy between one branch and PostgreSQL.
type dbLine struct {
	mu    sync.Mutex
	conns []net.Conn
	isCut bool
	deaf  sync.RWMutex // is held to keep back what the server says, so that commits go unheard
}

// newDBLine returns the URL that leads through it too.
func newDBLine(t *testing.T, where string) (*dbLine, string) {
	l, u := new(dbLine), check.Must(url.Parse(where))
	listener, target := check.Must(net.Listen("tcp", "127.0.0.1:0")), u.Host
	var tasks sync.WaitGroup
	pipe := func(to, from net.Conn, gate *sync.RWMutex) {
		defer to.Close()
		for buffer := make([]byte, 32<<10); ; {
			n, err := from.Read(buffer)
			gate.RLock()
			gate.RUnlock() //nolint:staticcheck // it only waits
			if _, failed := to.Write(buffer[:n]); err != nil || failed != nil {
				return
			}
		}
	}
	tasks.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", target)
			if err != nil {
				_ = client.Close()
				continue
			}
			l.mu.Lock()
			if l.conns = append(l.conns, client, server); l.isCut {
				_, _ = client.Close(), server.Close()
			}
			l.mu.Unlock()
			tasks.Go(func() { pipe(server, client, new(sync.RWMutex)) })
			tasks.Go(func() { pipe(client, server, &l.deaf) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		l.set(true)
		tasks.Wait()
	})
	u.Host = listener.Addr().String()
	return l, u.String()
}

// set closes every connection, and says whether new ones are to be closed too.
func (l *dbLine) set(cut bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.conns {
		_ = conn.Close()
	}
	l.conns, l.isCut = nil, cut
}

// cut loses the server's last replies, and then the connections.
func (l *dbLine) cut() {
	l.deaf.Lock()
	defer l.deaf.Unlock()
	time.Sleep(bankLease / 10)
	l.set(true)
}

// MAILROOM_TEST_SEED picks other payments, victims and moments.
func TestEveryBalanceIsExactAfterFaults(t *testing.T) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		runBank(t, newFile(t), nil)
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		server := pgtest.Start(t)
		runBank(t, check.Must(server.NewDatabase()), server)
	})
}

func runBank(t *testing.T, where string, server *pgtest.Server) {
	seed, _ := strconv.ParseUint(os.Getenv("MAILROOM_TEST_SEED"), 10, 64)
	random, dir := rand.New(rand.NewPCG(seed, 1<<63)), t.TempDir()
	var branches []*branch
	for i := range branchCount {
		b := &branch{branchSettings: branchSettings{where, dir, seed, i}, t: t}
		if server != nil {
			b.line, b.Where = newDBLine(t, where)
		}
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("seed %d, branch %d:\n%s", seed, i, check.Must(os.ReadFile(b.log())))
			}
		})
		b.start()
		branches = append(branches, b)
	}
	awaitAnswers(t, "the start", branches)

	faults := []string{"a kill", "a kill and a quick start", "a freeze", "a freeze", "a locked file"}
	if server != nil {
		faults = []string{"a kill", "a kill and a quick start", "a freeze", "a cut", "a short cut", "a short cut", "a database restart"}
	}
	random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	for _, fault := range faults {
		time.Sleep(time.Duration(random.Int64N(int64(bankLease / 2))))
		victim, began := branches[random.IntN(branchCount)], time.Now()
		outlastLease := func() {
			time.Sleep(bankLease * 5 / 4)
			awaitAnswers(t, fault+", on the other branches", slices.DeleteFunc(slices.Clone(branches), func(b *branch) bool { return b == victim }))
		}
		switch fault {
		case "a kill":
			victim.kill()
			outlastLease()
			victim.start()
		case "a kill and a quick start":
			victim.kill()
			victim.start()
		case "a freeze":
			victim.freeze()
			outlastLease()
			victim.thaw()
		case "a cut":
			victim.line.cut()
			outlastLease()
			victim.line.set(false)
		case "a short cut":
			victim.line.cut()
			victim.line.set(false)
		case "a database restart":
			server.Crash()
			check.OK(t, server.Resume())
		case "a locked file": // which cuts every branch from it
			eventually(t, "SQLite's writer", func() bool { return holdWriter(where, bankLease*5/4) })
		}
		awaitAnswers(t, fault, branches)
		t.Logf("%s (branch %d): all had answers again after %v", fault, victim.Number, time.Since(began).Round(time.Millisecond))
	}

	check.OK(t, os.WriteFile(filepath.Join(dir, "closed"), nil, 0o600))
	for _, b := range branches {
		eventually(t, "the last answers", func() bool { b.mustBeAlive(); return marked(dir, fmt.Sprint("done", b.Number)) })
	}
	for _, b := range branches {
		b.kill()
	}
	auditBank(t, where, accountsByAnswers(t, seed, dir))
}

// accountsByAnswers works out each account from nothing but what the tellers were told.
func accountsByAnswers(t *testing.T, seed uint64, dir string) map[string]account {
	want, serials := map[string]account{}, map[string][]int{}
	var paid, retried, repeated int
	for teller := range branchCount * tellersEach {
		first := map[int]slip{}
		for _, a := range bookOf(dir, teller).answers() {
			p := paymentOf(seed, teller, a.N)
			if a.Tries > 1 {
				retried++
			}
			if s, isRepeat := first[a.N]; isRepeat {
				repeated++
				check.True(t, s == a.Slip, "%+v got %+v, and then %+v", p, s, a.Slip)
				continue
			}
			first[a.N] = a.Slip
			check.True(t, p.Doomed == (a.Slip == slip{}), "%+v got %+v", p, a.Slip)
			if p.Doomed {
				continue
			}
			serials[p.From] = append(serials[p.From], a.Slip.Serial-1)
			change := func(key string, cents, payments, credits int) {
				was := want[key]
				want[key] = account{was.Cents + cents, was.Payments + payments, was.Credits + credits}
			}
			if change(p.From, 0, 1, 0); a.Slip.Paid {
				paid++
				change(p.From, -p.Cents, 0, 0)
				change(p.To, p.Cents, 0, 1)
			}
		}
	}
	for key, list := range serials {
		slices.Sort(list)
		check.True(t, slices.Equal(list, upTo(len(list))), "the slips of account %s skip or share a number: %v", key, list)
	}
	check.True(t, paid >= 50 && retried > 0 && repeated > 0, "too little happened to prove anything")
	t.Logf("seed %d: %d payments were paid, %d needed more tries, %d were asked again by a later process", seed, paid, retried, repeated)
	return want
}

// auditBank finishes what the branches left, and compares every account.
func auditBank(t *testing.T, where string, want map[string]account) {
	sys, store, set := openAccounts(t, where)
	eventually(t, "the queues to empty", func() bool {
		queues, err := store.Queues(t.Context())
		if err != nil || len(queues) > 0 {
			return false
		}
		letters, err := sys.DeadLetters().List(t.Context(), actors.Filter{})
		for _, l := range letters {
			if !diedTooOften(l.Err) {
				t.Fatalf("%+v became a dead letter: %v", l.Message, l.Err)
			}
			t.Logf("replaying %+v: %v", l.Message, l.Err)
		}
		if len(letters) > 0 {
			_, _ = sys.DeadLetters().Replay(t.Context(), actors.Filter{}) // what it leaves is listed again
		}
		return err == nil && len(letters) == 0
	})
	got := map[string]account{}
	for _, e := range check.Must(set.List(t.Context(), "", 0)) {
		check.OK(t, e.Err)
		got[e.Key] = e.State
	}
	check.Equal(t, got, want)
}
