package penstock

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"penstock/penstockv1"
)

const (
	// The server remembers a request id for at least this long. A later repeat could be charged again.
	requestIDLife = 10 * time.Minute
	// So that two renewals in a row may fail.
	renewalsPerHold = 4
	// For a server that does not say.
	usualHold = 4 * time.Second

	notRenewed = "a replica did not renew an open reservation, so its slots may have been freed"
)

// A check is what a client knows of one call, from its first attempt until it is settled.
type check struct {
	client  *Client
	request *penstockv1.CheckRequest
	// Whoever chose the request id may repeat the check, and must then find its reservation open.
	hasCallersID bool
	// A settle may have closed the reservation, so a renewal that fails is no surprise.
	isSettling atomic.Bool

	mu    sync.Mutex
	known progress
}

type progress struct {
	attempts int
	// The replica that was asked last.
	replica     int
	reservation string
	hold        time.Duration
	// When the first reply was lost, while it is unknown whether that attempt was charged.
	lostAt time.Time
}

// isInDoubt says that an attempt may have been charged, and that repeating it would tell.
func (p progress) isInDoubt() bool {
	return !p.lostAt.IsZero()
}

func (p progress) isTooOldToRepeat() bool {
	return p.isInDoubt() && time.Since(p.lostAt) >= requestIDLife
}

func (p progress) mayBeOpen() bool {
	return p.isInDoubt() || p.reservation != ""
}

func (k *check) progress() progress {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.known
}

// attempt sends the check once, and notes what that shows.
func (k *check) attempt(ctx context.Context, at int) (*penstockv1.CheckResponse, *failure) {
	answer := &penstockv1.CheckResponse{}
	failed := k.client.send(ctx, at, penstockv1.Limiter_Check_FullMethodName, k.request, answer)
	k.mu.Lock()
	defer k.mu.Unlock()
	known := &k.known
	known.attempts, known.replica = known.attempts+1, at
	switch {
	case failed != nil:
		if failed.kind == inDoubt && k.request.RequestId != "" && !known.mayBeOpen() {
			known.lostAt = time.Now()
		}
		return nil, failed
	case answer.Allowed:
		known.reservation, known.hold, known.lostAt = answer.Reservation, answer.Hold.AsDuration(), time.Time{}
	// A denial that was made without the store says nothing of an earlier attempt.
	case !answer.Degraded:
		known.lostAt = time.Time{}
	}
	return answer, nil
}

// attemptFor returns as soon as its caller's context ends. The attempt goes on, since its answer may be on its
// way, and is then given back. One with the caller's own id is cancelled, which makes the server undo it.
func (k *check) attemptFor(caller context.Context, at int) (*penstockv1.CheckResponse, *failure, error) {
	if caller.Done() == nil {
		answer, failed := k.attempt(context.Background(), at)
		return answer, failed, nil
	}
	ctx, cancel := context.Background(), func() {}
	if k.hasCallersID {
		ctx, cancel = context.WithCancel(ctx)
	}
	defer cancel()
	var answer *penstockv1.CheckResponse
	var failed *failure
	done := make(chan struct{})
	k.client.workers.run(func() {
		answer, failed = k.attempt(ctx, at)
		close(done)
	})
	select {
	case <-done:
		return answer, failed, nil
	case <-caller.Done():
		k.client.settles.start(func(hasRoom bool) {
			<-done
			k.giveBack(hasRoom)
		})
		return nil, nil, caller.Err()
	}
}

// keepOpen runs beside the work, until the context ends. If the check's reply was lost, it first finds
// the reservation.
func (k *check) keepOpen(ctx context.Context) {
	for waits := 0; k.progress().isInDoubt() && !k.progress().isTooOldToRepeat(); waits++ {
		if sleep(ctx, backoff(waits)) != nil {
			return
		}
		if at, ok := k.client.choose(k.progress().replica + 1); ok {
			k.attempt(ctx, at)
		}
	}
	if known := k.progress(); known.reservation != "" {
		k.keepRenewing(ctx, known)
	}
}

// keepRenewing cuts a renewal short when the next one is due, so that a silent replica cannot use up the hold.
// The next then has its whole timeout, in case every replica is slow.
func (k *check) keepRenewing(ctx context.Context, known progress) {
	if known.hold <= 0 {
		known.hold = usualHold
	}
	request := &penstockv1.RenewRequest{Reservation: known.reservation}
	interval, from, wasCutShort, hasWarned := known.hold/renewalsPerHold, known.replica, false, false
	for started := time.Now(); sleep(ctx, interval-time.Since(started)) == nil && ctx.Err() == nil; {
		started = time.Now()
		at, ok := k.client.choose(from)
		if !ok {
			continue
		}
		attempt, cancel := context.WithCancel(ctx)
		cut := time.AfterFunc(interval, cancel)
		if wasCutShort {
			cut.Stop()
		}
		answer := &penstockv1.RenewResponse{}
		failed := k.client.send(attempt, at, penstockv1.Limiter_Renew_FullMethodName, request, answer)
		wasCutShort = failed != nil && attempt.Err() != nil
		cut.Stop()
		cancel()
		if failed == nil && answer.Renewed {
			from = at
			continue
		}
		from = at + 1
		if failed == nil && !hasWarned && !k.isSettling.Load() {
			hasWarned = true
			k.client.warnings.give(notRenewed)
		}
	}
}
