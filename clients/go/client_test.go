package penstock_test

// These test what only the Go client has. The rest is in clients/scenarios, whose policy the server has.
// `tests/run` starts it, and sets PENSTOCK_GRPC_ADDR.

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"penstock"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T) *penstock.Client {
	addresses := []string{os.Getenv("PENSTOCK_GRPC_ADDR")}
	client := must(penstock.New(penstock.Config{Addresses: addresses, WhenAway: penstock.Open, Timeout: time.Hour}))
	t.Cleanup(func() { must(0, client.Close()) })
	return client
}

func awaitUsed(t *testing.T, client *penstock.Client, call *penstock.Call, used uint64) {
	t.Helper()
	for started := time.Now(); must(client.Check(t.Context(), call.Costing(0))).Limits[0].Used != used; {
		if time.Since(started) > 2*time.Minute {
			t.Fatalf("the budget never came to have used %d", used)
		}
	}
}

func TestSettingsThatWouldSwitchLimitsOffAreRefused(t *testing.T) {
	addresses := []string{"127.0.0.1:1"}
	for _, config := range []penstock.Config{{Addresses: addresses}, {Addresses: addresses, WhenAway: penstock.Open, Timeout: 500}} {
		if _, err := penstock.New(config); err == nil {
			t.Errorf("%+v was accepted", config)
		}
	}
	if _, err := connect(t).Check(t.Context(), penstock.NewCall("test", "once")); !errors.Is(err, penstock.ErrRefused) {
		t.Errorf("a key with no value gave %v", err)
	}
}

func TestAValueThatIsNotTextIsStillLimited(t *testing.T) {
	client, call := connect(t), penstock.NewCall("test", "once", rand.Text()+"\xff")
	if first, second := must(client.Check(t.Context(), call)), must(client.Check(t.Context(), call)); first.Away || second.Allowed {
		t.Errorf("got %+v and then %+v", first, second)
	}
}

func TestAcquireGivesTheDenialRatherThanOutlastItsContext(t *testing.T) {
	client, call := connect(t), penstock.NewCall("test", "once", rand.Text())
	must(client.Check(t.Context(), call))
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	if decision := must(client.Acquire(ctx, call, 48*time.Hour)); decision.Allowed || decision.Attempts != 1 {
		t.Errorf("got %+v", decision)
	}
}

func TestAHandlerThatPanicsStillSettlesWithItsUsage(t *testing.T) {
	client, call := connect(t), penstock.NewCall("test", "postgres", rand.Text()).Amount("output", 100)
	handler := client.Middleware(func(*http.Request) *penstock.Call { return call })(
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			penstock.UsageFrom(r.Context()).SetAmount("output", 7)
			panic(http.ErrAbortHandler)
		}))
	if _, err := http.Get(httptest.NewServer(handler).URL); err == nil {
		t.Error("the panic was swallowed")
	}
	awaitUsed(t, client, call, 7)
}

func TestTheInterceptorsDenyWithARetryTimeAndFreeACancelledStream(t *testing.T) {
	client, owner := connect(t), rand.Text()
	once, slots := penstock.NewCall("test", "once", owner), penstock.NewCall("test", "slots", owner)
	server := grpc.NewServer(
		grpc.UnaryInterceptor(client.UnaryServerInterceptor(func(context.Context, string) *penstock.Call { return once })),
		grpc.StreamInterceptor(client.StreamServerInterceptor(func(context.Context, string) *penstock.Call { return slots })),
	)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go server.Serve(listener)
	defer server.Stop()
	service := grpc_health_v1.NewHealthClient(must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))))

	var headers metadata.MD
	must(service.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}, grpc.Header(&headers)))
	if left := headers.Get("ratelimit-remaining"); len(left) != 1 || left[0] != "0" {
		t.Errorf("the headers are %v", headers)
	}
	_, err := service.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	denial := status.Convert(err)
	if denial.Code() != codes.ResourceExhausted || denial.Details()[0].(*errdetails.RetryInfo).RetryDelay.Seconds < 80_000 {
		t.Errorf("the denial is %v", denial)
	}

	ctx, cancel := context.WithCancel(t.Context())
	must(must(service.Watch(ctx, &grpc_health_v1.HealthCheckRequest{})).Recv())
	awaitUsed(t, client, slots, 1)
	cancel()
	awaitUsed(t, client, slots, 0)
}

func limitedBy(client *penstock.Client, call *penstock.Call, next http.Handler) http.Handler {
	return client.Middleware(func(*http.Request) *penstock.Call { return call })(next)
}

func TestAnOuterMiddlewareGetsTheUsageToo(t *testing.T) {
	client, call := connect(t), penstock.NewCall("test", "postgres", rand.Text()).Amount("output", 100)
	work := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { penstock.UsageFrom(r.Context()).SetAmount("output", 7) })
	inner := limitedBy(client, penstock.NewCall("test", "once", rand.Text()), work)
	limitedBy(client, call, inner).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
	awaitUsed(t, client, call, 7)
}

func TestAnInnerInterceptorsDenialGivesTheOuterEstimateBack(t *testing.T) {
	client, owner := connect(t), rand.Text()
	call, never := penstock.NewCall("test", "postgres", owner).Amount("output", 100), penstock.NewCall("test", "once", owner).Costing(2)
	outer := client.UnaryServerInterceptor(func(context.Context, string) *penstock.Call { return call })
	inner := client.UnaryServerInterceptor(func(context.Context, string) *penstock.Call { return never })
	info := &grpc.UnaryServerInfo{}
	_, err := outer(t.Context(), nil, info, func(ctx context.Context, _ any) (any, error) { return inner(ctx, nil, info, nil) })
	if status.Code(err) != codes.ResourceExhausted {
		t.Errorf("got %v", err)
	}
	awaitUsed(t, client, call, 0)
}

func TestWorkThatCameBeforeAnInnerDenialIsCharged(t *testing.T) {
	client, nothing := connect(t), http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	for used, work := range map[uint64]func(once http.Handler, r *http.Request){
		7:   func(_ http.Handler, r *http.Request) { penstock.UsageFrom(r.Context()).SetAmount("output", 7) },
		100: func(once http.Handler, r *http.Request) { once.ServeHTTP(httptest.NewRecorder(), r) },
	} {
		owner := rand.Text()
		call, once := penstock.NewCall("test", "postgres", owner).Amount("output", 100), penstock.NewCall("test", "once", owner)
		limitedBy(client, call, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			work(limitedBy(client, once, nothing), r)
			limitedBy(client, once.Costing(2), nothing).ServeHTTP(w, r)
		})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
		must(0, client.Flush(t.Context()))
		awaitUsed(t, client, call, used)
	}
}

func TestUsageFromAHandlerThatOutlivesItsRequestIsLogged(t *testing.T) {
	var log bytes.Buffer
	config := penstock.Config{Addresses: []string{os.Getenv("PENSTOCK_GRPC_ADDR")}, WhenAway: penstock.Open, Timeout: time.Hour}
	config.Logger = slog.New(slog.NewTextHandler(&log, nil))
	client, call := must(penstock.New(config)), penstock.NewCall("test", "postgres", rand.Text()).Amount("output", 100)
	answered, ended := make(chan struct{}), make(chan struct{})
	work := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		defer close(ended)
		for isLast := false; !isLast; penstock.UsageFrom(r.Context()).SetAmount("output", 7) {
			select {
			case <-answered:
				isLast = true
			default:
			}
		}
	})
	limitedBy(client, call, http.TimeoutHandler(work, time.Millisecond, "")).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
	close(answered)
	<-ended
	if must(0, client.Close()); !strings.Contains(log.String(), "after its call was settled") {
		t.Errorf("the log has %q", &log)
	}
}

func TestWorkThatOutlastsTheClientIsStillSettledAndLimited(t *testing.T) {
	client, owner := connect(t), rand.Text()
	call, once := penstock.NewCall("test", "postgres", owner).Amount("output", 100), penstock.NewCall("test", "once", owner)
	decision := must(client.Reserve(t.Context(), call, 0))
	must(client.Check(t.Context(), once))
	must(0, client.Close())
	decision.Usage.SetAmount("output", 7)
	decision.Close()
	awaitUsed(t, client, call, 7)
	if later := must(client.Check(t.Context(), once)); later.Allowed || later.Away {
		t.Errorf("got %v", later)
	}
}

func TestASecondSettleDoesNotClaimFiguresThatWereNotCharged(t *testing.T) {
	client, call := connect(t), penstock.NewCall("test", "postgres", rand.Text()).Amount("output", 100)
	decision := must(client.Reserve(t.Context(), call, 0))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	decision.Usage.SetAmount("output", 7)
	_, _ = decision.Settle(ended)
	awaitUsed(t, client, call, 7)
	same := must(decision.Settle(t.Context()))
	decision.Usage.SetAmount("output", 900)
	if other := must(decision.Settle(t.Context())); same != penstock.Settled || other != penstock.AlreadySettled {
		t.Errorf("got %s and then %s", same, other)
	}
}

func TestPrintingShowsNoSecret(t *testing.T) {
	config := penstock.Config{Addresses: []string{"127.0.0.1:1"}, WhenAway: penstock.Open, Token: "hunter2"}
	decision := must(connect(t).Reserve(t.Context(), penstock.NewCall("test", "slots", rand.Text()), 0))
	defer decision.Close()
	var text bytes.Buffer
	for _, value := range []any{config, &config, must(penstock.New(config)), decision} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s"} {
			fmt.Fprintf(&text, verb, value)
		}
		slog.New(slog.NewJSONHandler(&text, nil)).Info("", "value", value)
	}
	if all := text.String(); strings.Contains(all, "hunter2") || strings.Contains(all, decision.ReservationID()) {
		t.Error(all)
	}
}
