// Package penstock calls the Penstock rate-limit service, with deadlines, retries, reservations,
// net/http middleware and gRPC interceptors.
//
// A denial is an answer and no error, and so is a check while Penstock is away.
package penstock

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"penstock/penstockv1"
)

// A check with a request id may lose this many replies, even if its caller does not wait for a turn.
const attemptsInDoubt = 3

// A Client serves any number of goroutines, which share its connections, breakers and retry budget.
type Client struct {
	config   Config
	replicas []*replica
	turn     atomic.Uint32
	retries  retries
	warnings warnings
	settles  settles
	workers  workers
	// Behind a pointer, so that printing the client does not show it.
	token *string
	// Each attempt on the replicas' own connections holds this for reading.
	connected   sync.RWMutex
	isShut      bool
	stopWorkers context.CancelFunc
}

// New makes a client. It connects at the first call, so Penstock need not be up.
func New(config Config) (*Client, error) {
	if err := config.complete(); err != nil {
		return nil, fmt.Errorf("penstock: %w", err)
	}
	client := &Client{
		config:   config,
		retries:  retries{budget: *config.RetryBudget, left: config.RetryBudget.Burst, countedAt: time.Now()},
		warnings: warnings{logger: config.Logger},
		workers:  workers{jobs: make(chan func())},
	}
	client.token, client.config.Token = &config.Token, ""
	working, stop := context.WithCancel(context.Background())
	client.workers.stop, client.stopWorkers = working.Done(), stop
	client.turn.Store(rand.Uint32())
	for _, address := range config.Addresses {
		connection, err := config.dial(address)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("penstock: %w", err), client.Close())
		}
		client.replicas = append(client.replicas, &replica{address: address, connection: connection})
	}
	return client, nil
}

// Check asks once. If a leaky bucket admits the call, it returns when the call's turn has come.
// The error is [ErrRefused] or the context's.
func (c *Client) Check(ctx context.Context, call *Call) (*Decision, error) {
	return c.decide(ctx, call, asking{})
}

// Acquire asks until the call is allowed. It returns the denial as soon as waiting would outlast patience,
// or the context's deadline.
func (c *Client) Acquire(ctx context.Context, call *Call, patience time.Duration) (*Decision, error) {
	return c.decide(ctx, call, asking{patience: patience})
}

// Reserve is Acquire for a call whose cost is settled later. The check has a request id, so it is repeated if
// its reply is lost, and charged once. The reservation renews itself until you call [Decision.Close], whether
// or not the context has ended.
func (c *Client) Reserve(ctx context.Context, call *Call, patience time.Duration) (*Decision, error) {
	return c.decide(ctx, call, asking{patience: patience, needsID: true, renews: true})
}

// Flush waits for the settles that are on their way.
func (c *Client) Flush(ctx context.Context) error {
	return c.settles.wait(ctx)
}

// Close waits for the settles and attempts that are on their way, and then disconnects. Work that is still
// running goes on: each of its later attempts makes a connection of its own.
func (c *Client) Close() error {
	err := c.Flush(context.Background())
	c.connected.Lock()
	defer c.connected.Unlock()
	if !c.isShut {
		c.isShut = true
		c.stopWorkers()
		for _, replica := range c.replicas {
			err = errors.Join(err, replica.connection.Close())
		}
	}
	return err
}

type asking struct {
	patience                 time.Duration
	needsID, renews, forHTTP bool
}

func (c *Client) decide(ctx context.Context, call *Call, how asking) (*Decision, error) {
	switch {
	case call == nil:
		return nil, fmt.Errorf("%w: the call is nil", ErrRefused)
	case call.err != nil:
		return nil, call.err
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	k := &check{client: c, request: call.request(), hasCallersID: call.requestID != ""}
	k.request.ForHttp = how.forHTTP
	if how.needsID && !k.hasCallersID {
		k.request.RequestId = cryptorand.Text()
	}
	answer, failed, err := c.askUntil(ctx, k, how.patience)
	if err != nil {
		return nil, err
	}
	if failed != nil {
		answer = &penstockv1.CheckResponse{Allowed: c.config.WhenAway == Open && failed.kind != refused}
	}
	c.warnOfUnmatched(k.request, answer)
	decision := decisionOf(answer, k)
	decision.Away = failed != nil
	if !decision.Allowed {
		k.giveBackLater()
	} else if how.renews && k.progress().mayBeOpen() {
		decision.renew()
	}
	if failed != nil && failed.kind == refused {
		return nil, fmt.Errorf("%w: %s", ErrRefused, failed.cause)
	}
	if delay := answer.Delay.AsDuration(); delay > 0 {
		if err := sleep(ctx, delay); err != nil {
			decision.stopRenewing()
			k.giveBackLater()
			return nil, err
		}
	}
	return decision, nil
}

// askUntil returns an error only if the context ends, and then sees to it that the call is given back.
func (c *Client) askUntil(ctx context.Context, k *check, patience time.Duration) (*penstockv1.CheckResponse, *failure, error) {
	started, waits := time.Now(), 0
	if deadline, ok := ctx.Deadline(); ok {
		// The last attempt must still have time to be answered.
		patience = min(patience, deadline.Sub(started)-shortestWait)
	}
	c.retries.countCall()
	for {
		answer, failed, err := c.ask(ctx, k)
		if err != nil {
			return nil, nil, err
		}
		least, spread, isFinal := c.waitAfter(k.progress(), answer, failed, waits)
		// With no retries left it waits on, and sends nothing.
		for hasRetry := false; !hasRetry; hasRetry = c.retries.take() {
			left := patience - time.Since(started)
			if isFinal || left <= least {
				return answer, failed, nil
			}
			if err := sleep(ctx, least+min(spread, rand.N(left-least))); err != nil {
				k.giveBackLater()
				return nil, nil, err
			}
			waits++
			least, spread = backoff(waits), 0
		}
	}
}

// ask goes from one replica to the next, for as long as that cannot charge the call twice.
func (c *Client) ask(ctx context.Context, k *check) (*penstockv1.CheckResponse, *failure, error) {
	left := [...]int{notSent: len(c.replicas), inDoubt: 1, storeFailed: 1, refused: 1}
	if k.request.RequestId != "" {
		left[inDoubt] = attemptsInDoubt
	}
	from := int(c.turn.Add(1) % uint32(len(c.replicas)))
	var last *failure
	for last == nil || left[last.kind] > 0 {
		at, ok := c.choose(from)
		if !ok || last != nil && !c.retries.take() {
			break
		}
		answer, failed, err := k.attemptFor(ctx, at)
		if failed == nil {
			return answer, nil, err
		}
		from, last = at+1, failed
		left[failed.kind]--
	}
	if last == nil {
		last = &failure{notSent, "no replica can be reached"}
	}
	return nil, last, nil
}

// waitAfter returns the least wait before asking again, and jitter to add to it.
func (c *Client) waitAfter(known progress, answer *penstockv1.CheckResponse, failed *failure, waits int) (least, spread time.Duration, isFinal bool) {
	switch {
	case failed == nil && !answer.Allowed && answer.RetryAfter != nil:
		// A crowd that is spread much wider than this would leave the budget idle.
		var untilFull time.Duration
		for _, limit := range answer.Limits {
			if !limit.Allowed {
				untilFull = max(untilFull, limit.ResetAfter.AsDuration())
			}
		}
		return answer.RetryAfter.AsDuration(), jitter(2*untilFull, waits), false
	case failed == nil || failed.kind == refused:
		return 0, 0, true
	case known.isInDoubt():
		return backoff(waits), 0, known.isTooOldToRepeat()
	default:
		return backoff(waits), 0, failed.kind != notSent || c.config.WhenAway == Open || c.areAllAway()
	}
}

func (c *Client) warnOfUnmatched(request *penstockv1.CheckRequest, answer *penstockv1.CheckResponse) {
	for _, position := range answer.Unmatched {
		if int(position) >= len(request.Descriptors) {
			continue
		}
		// Values may be secrets.
		var keys []string
		for _, entry := range request.Descriptors[position].Entries {
			keys = append(keys, entry.Key)
		}
		c.warnings.give(fmt.Sprintf(
			"the keys %q match no rule of the domain %q, so nothing limits them: `penstock explain` says why", keys, request.Domain))
	}
}
