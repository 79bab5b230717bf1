package penstock

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	storeFailedTrailer = "penstock-store-failed"
	failuresToOpen     = 3
	// An open breaker lets one attempt through in each such span.
	breakerRest = time.Second
)

type failureKind int

const (
	// It surely did not leave this process.
	notSent failureKind = iota
	// No reply came, and Penstock may have acted on it.
	inDoubt
	// The replica gives back what a check has charged, and goes on trying a settle.
	storeFailed
	// It is malformed, too large or not permitted.
	refused
)

type failure struct {
	kind  failureKind
	cause string
}

// A replica is one address, behind a circuit breaker.
type replica struct {
	address    string
	connection *grpc.ClientConn

	mu         sync.Mutex
	failures   int
	restsUntil time.Time
}

func (r *replica) letsThrough() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failures < failuresToOpen {
		return true
	}
	if time.Now().Before(r.restsUntil) {
		return false
	}
	r.restsUntil = time.Now().Add(breakerRest)
	return true
}

func (r *replica) isAway() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failures >= failuresToOpen
}

// note counts an attempt, and returns how many in a row had failed before it.
func (r *replica) note(hasAnswered bool) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.failures
	if hasAnswered {
		r.failures = 0
	} else {
		r.failures, r.restsUntil = before+1, time.Now().Add(breakerRest)
	}
	return before
}

// choose returns the first replica from this position on whose breaker lets an attempt through.
func (c *Client) choose(from int) (int, bool) {
	for step := range c.replicas {
		if at := (from + step) % len(c.replicas); c.replicas[at].letsThrough() {
			return at, true
		}
	}
	return from % len(c.replicas), false
}

func (c *Client) areAllAway() bool {
	for _, replica := range c.replicas {
		if !replica.isAway() {
			return false
		}
	}
	return true
}

// connectionTo returns a connection that [Client.Close] leaves open until release is called.
func (c *Client) connectionTo(r *replica) (connection *grpc.ClientConn, release func(), err error) {
	c.connected.RLock()
	if !c.isShut {
		return r.connection, c.connected.RUnlock, nil
	}
	c.connected.RUnlock()
	connection, err = c.config.dial(r.address)
	return connection, func() { _ = connection.Close() }, err
}

// send makes one attempt, and tells the replica's breaker how it went. The context is never a caller's own,
// whose metadata is not for Penstock and whose deadline says nothing of the replica.
func (c *Client) send(ctx context.Context, at int, method string, request, reply proto.Message) *failure {
	replica := c.replicas[at]
	connection, release, err := c.connectionTo(replica)
	if err != nil {
		return &failure{notSent, err.Error()}
	}
	defer release()
	attempt, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	if *c.token != "" {
		attempt = metadata.AppendToOutgoingContext(attempt, "authorization", "Bearer "+*c.token)
	}
	var reached peer.Peer
	var trailer metadata.MD
	err = connection.Invoke(attempt, method, request, reply, grpc.Peer(&reached), grpc.Trailer(&trailer))
	failed := failureOf(err, reached, trailer)
	switch {
	case failed != nil && ctx.Err() != nil:
	case failed != nil && (failed.kind == notSent || failed.kind == inDoubt):
		if replica.note(false) == 0 {
			c.config.Logger.Warn("Penstock gives no answer", "address", replica.address, "cause", failed.cause)
		}
	// A failed store counts as an answer. An open breaker would switch off the limits that are still enforced.
	case replica.note(true) > 0:
		c.config.Logger.Info("Penstock is back", "address", replica.address)
	}
	if failed != nil && failed.kind == storeFailed {
		c.warnings.give("Penstock's store has failed: " + failed.cause)
	}
	return failed
}

func failureOf(err error, reached peer.Peer, trailer metadata.MD) *failure {
	if err == nil {
		return nil
	}
	kind := inDoubt
	switch code := status.Code(err); {
	case code == codes.InvalidArgument || code == codes.PermissionDenied || code == codes.ResourceExhausted:
		kind = refused
	case len(trailer.Get(storeFailedTrailer)) > 0:
		kind = storeFailed
	// gRPC names the peer as soon as the call has a stream.
	case reached.Addr == nil:
		kind = notSent
	}
	return &failure{kind, status.Convert(err).Message()}
}
