package penstock_test

// These test what only the Go client has. The rest is in clients/scenarios, whose policy the server has.
// `tests/run` starts it, and sets PENSTOCK_GRPC_ADDR.

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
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
