package penstock

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// WhenAway is what a check answers when Penstock does not.
type WhenAway int

const (
	// Open allows the call. It is charged only if the check has reached Penstock.
	Open WhenAway = iota + 1
	// Closed denies the call.
	Closed
)

// Config holds a client's settings. Only Addresses and WhenAway are required.
type Config struct {
	// Addresses are the HOST:PORT of each replica's gRPC listener, or of a balancer.
	Addresses []string
	WhenAway  WhenAway
	// Timeout is the deadline of each attempt. The default is 500 ms.
	Timeout time.Duration
	// SettleTimeout is how long a settle is repeated before it is given up. The default is 30 s.
	SettleTimeout time.Duration
	// Without TLS, calls travel in plain text.
	TLS *tls.Config
	// Token is one from the server's callers file.
	Token string
	// RetryBudget defaults to 100 retries, plus 10 a second, plus one for every five calls.
	RetryBudget *RetryBudget
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

// Format prints the settings without the token.
func (c Config) Format(out fmt.State, _ rune) {
	fmt.Fprintf(out, "{Addresses:%v WhenAway:%d Timeout:%v SettleTimeout:%v}", c.Addresses, c.WhenAway, c.Timeout, c.SettleTimeout)
}

// LogValue keeps the token out of [slog]'s JSON too.
func (c Config) LogValue() slog.Value {
	return slog.StringValue(fmt.Sprint(c))
}

// A RetryBudget allows Burst + PerSecond × seconds + PerCall × calls retries in any span.
type RetryBudget struct {
	Burst, PerSecond, PerCall float64
}

// complete checks the settings, and fills in the defaults.
func (c *Config) complete() error {
	if len(c.Addresses) == 0 {
		return errors.New("a client needs an address")
	}
	for _, address := range c.Addresses {
		_, port, _ := net.SplitHostPort(address)
		if _, err := strconv.ParseUint(port, 10, 16); err != nil || strings.Contains(address, "/") {
			return fmt.Errorf("%q is not HOST:PORT", address)
		}
	}
	c.Token = strings.TrimSpace(c.Token)
	switch {
	case c.WhenAway != Open && c.WhenAway != Closed:
		return errors.New("WhenAway must be Open or Closed")
	case isTooShort(c.Timeout) || isTooShort(c.SettleTimeout):
		return errors.New("a timeout must be at least a millisecond, as in 500 * time.Millisecond")
	case strings.ContainsFunc(c.Token, func(r rune) bool { return r < ' ' || r > '~' }):
		return errors.New("a token must be one line of ASCII text")
	}
	if c.Timeout == 0 {
		c.Timeout = 500 * time.Millisecond
	}
	if c.SettleTimeout == 0 {
		c.SettleTimeout = 30 * time.Second
	}
	if c.RetryBudget == nil {
		c.RetryBudget = &RetryBudget{Burst: 100, PerSecond: 10, PerCall: 0.2}
	}
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	return nil
}

// A bare number is nanoseconds, and every attempt would then time out.
func isTooShort(timeout time.Duration) bool {
	return timeout != 0 && timeout < time.Millisecond
}

func (c *Config) dial(address string) (*grpc.ClientConn, error) {
	transport := insecure.NewCredentials()
	if c.TLS != nil {
		transport = credentials.NewTLS(c.TLS)
	}
	// Left alone, gRPC would stay away from a replica that is back for up to two minutes.
	reconnect := grpcbackoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, time.Second
	return grpc.NewClient(
		"dns:///"+address,
		grpc.WithTransportCredentials(transport),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 10 * time.Second}),
		// A service config could make gRPC send a check twice.
		grpc.WithDisableServiceConfig(),
		// Or a connection to a host that has vanished would be kept for many minutes.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 2 * time.Second}),
	)
}
