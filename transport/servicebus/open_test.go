//go:build unix

package servicebus

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"

	"github.com/mailroom/mailroom/actors"
	"github.com/mailroom/mailroom/internal/check"
	"github.com/mailroom/mailroom/internal/servertest"
	"github.com/mailroom/mailroom/transport/broker"
)

// These tests use the SDK itself, as far as it goes with no AMQP server.

const secret = "made-up-s3cret"

type madeUpToken struct{}

func (madeUpToken) GetToken(context.Context, policy.TokenRequestOptions) (azcore.AccessToken, error) {
	return azcore.AccessToken{Token: secret, ExpiresOn: time.Now().Add(time.Hour)}, nil
}

func connectionString(host string) string {
	return "Endpoint=sb://" + host + "/;SharedAccessKeyName=test;SharedAccessKey=" + secret
}

func configsOf(host string) []Config {
	return []Config{{ConnectionString: connectionString(host)}, {Namespace: host, Credential: madeUpToken{}}}
}

func serve(t *testing.T, handler http.HandlerFunc) []Config {
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	configs := configsOf(server.Listener.Addr().String())
	for i := range configs {
		configs[i].Admin.Transport = server.Client()
	}
	return configs
}

func checkRefusal(t *testing.T, err, want error) {
	t.Helper()
	check.Is(t, err, want)
	text := fmt.Sprintf("%v %+v", err, err)
	check.True(t, !strings.Contains(text, secret) && !strings.Contains(text, "sig="), "a credential is in %v", err)
}

func TestOpenRefusals(t *testing.T) {
	nobody := servertest.Address(servertest.Port(t))
	for _, config := range []Config{
		{}, {Namespace: nobody}, {ConnectionString: secret}, {ConnectionString: connectionString(nobody + "%zz")},
		{ConnectionString: connectionString(nobody) + ";UseDevelopmentEmulator=" + secret},
		{ConnectionString: connectionString(nobody), Credential: madeUpToken{}},
		{Namespace: connectionString(nobody), Credential: madeUpToken{}},
	} {
		checkRefusal(t, check.Err(Open(t.Context(), config)), actors.ErrInvalid)
	}
	for _, config := range configsOf(nobody) {
		checkRefusal(t, check.Err(Open(t.Context(), config)), broker.ErrUnavailable)
	}
	for _, config := range serve(t, func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, "<Error><Detail><![CDATA[bad token "+r.Header.Get("Authorization")+"]]></Detail></Error>", http.StatusUnauthorized)
	}) {
		checkRefusal(t, check.Err(Open(t.Context(), config)), actors.ErrInvalid)
	}
}

func TestServiceTimeNeedsNoRight(t *testing.T) {
	date := time.Date(2031, 2, 3, 4, 5, 6, 0, time.UTC)
	for _, config := range serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Date", date.Format(http.TimeFormat))
		w.WriteHeader(http.StatusUnauthorized)
	}) {
		got := check.Must(check.Must(config.manager()).serviceTime(t.Context()))
		check.True(t, got.Equal(date), "got %v", got)
	}
}

func TestOpenWithNoWayToTheMessages(t *testing.T) {
	for _, config := range serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/$namespaceinfo" {
			http.Error(w, "<Error><Detail>no more topics</Detail></Error>", http.StatusForbidden)
			return
		}
		fmt.Fprint(w, `<entry><content><NamespaceInfo><MessagingSKU>Standard</MessagingSKU>
			<CreatedTime>2020-01-01T00:00:00Z</CreatedTime><ModifiedTime>2020-01-01T00:00:00Z</ModifiedTime></NamespaceInfo></content></entry>`)
	}) {
		config.Client.CustomEndpoint = servertest.Address(servertest.Port(t))
		sys := check.Must(actors.NewSystem())
		check.Says(t, actors.Register[int](sys, "numbers", actors.Via(check.Must(Open(t.Context(), config)))), "status 403: no more topics")

		bus := check.Must(Open(t.Context(), config, broker.ManualTopology(), broker.SendLimit(300*time.Millisecond)))
		check.OK(t, actors.Register[step](sys, "steps", actors.Via(bus), actors.Key(keyOf)))
		checkRefusal(t, actors.Publish(t.Context(), sys, step{}), broker.ErrUnavailable)
		checkRefusal(t, check.Err(actors.Subscribe(sys, "log", func(context.Context, step) error { return nil })), broker.ErrUnavailable)
		checkRefusal(t, check.Err(sys.DeadLetters().List(t.Context(), actors.Filter{})), broker.ErrUnavailable)
		check.OK(t, sys.Close())
	}
}
