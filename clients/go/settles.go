package penstock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"penstock/penstockv1"
)

// While this many are under way, a further settle is not repeated.
const mostSettles = 10_000

const noReservation = "usage was given for a call with no reservation, so it is not charged: " +
	"Penstock was away, the estimate was 0, or no limit has `hold`"

// settles counts those that are under way, so that they can be bounded and waited for.
type settles struct {
	mu       sync.Mutex
	underWay int
	// Closed when none is under way any more.
	ended chan struct{}
}

// start runs a settle in a goroutine of its own, so that no cancellation stops it.
func (s *settles) start(settle func(hasRoom bool)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.underWay++; s.underWay == 1 {
		s.ended = make(chan struct{})
	}
	hasRoom := s.underWay <= mostSettles
	go func() {
		settle(hasRoom)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.underWay--; s.underWay == 0 {
			close(s.ended)
		}
	}()
}

func (s *settles) wait(ctx context.Context) error {
	s.mu.Lock()
	ended := s.ended
	s.mu.Unlock()
	if ended == nil {
		return nil
	}
	select {
	case <-ended:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// giveBack refunds the estimate of a call whose work never began.
func (k *check) giveBack(hasRoom bool) {
	if k.hasCallersID || !k.progress().mayBeOpen() {
		return
	}
	var nothing Usage
	nothing.SetCost(0)
	for name := range k.request.Amounts {
		nothing.SetAmount(name, 0)
	}
	_, _ = k.close(nothing.request(), hasRoom)
}

func (k *check) giveBackLater() {
	if k.progress().mayBeOpen() {
		k.client.settles.start(k.giveBack)
	}
}

// close is a reservation's last settle. After a refusal it still frees the slots.
func (k *check) close(request *penstockv1.SettleRequest, hasRoom bool) (SettleState, error) {
	state, err := k.settle(request, hasRoom)
	if errors.Is(err, ErrRefused) {
		request.Amounts = nil
		return k.settle(request, hasRoom)
	}
	return state, err
}

// settle logs whatever may leave the usage uncharged, since its caller may be gone. It leaves out the
// reservation's id, with which anyone could settle.
func (k *check) settle(request *penstockv1.SettleRequest, hasRoom bool) (SettleState, error) {
	k.isSettling.Store(true)
	state, mayHaveRun, err := k.repeatSettle(request, hasRoom)
	k.isSettling.Store(!errors.Is(err, ErrRefused))
	if state == Settled || state == AlreadySettled && mayHaveRun {
		return state, nil
	}
	logger := k.client.config.Logger.With("amounts", request.Amounts)
	if request.Cost != nil {
		logger = logger.With("cost", *request.Cost)
	}
	switch {
	case errors.Is(err, ErrRefused):
		logger.Error("a settle was refused", "error", err)
	case err != nil:
		logger.Error("a settle was given up", "error", err)
	case state == NoReservation:
		k.client.warnIfUncharged(request)
	default:
		logger.Warn("a reservation was no longer open, so its usage may not be charged", "state", state)
	}
	return state, err
}

func (c *Client) warnIfUncharged(request *penstockv1.SettleRequest) {
	hasCost := request.GetCost() > 0
	for _, amount := range request.Amounts {
		hasCost = hasCost || amount > 0
	}
	if hasCost {
		c.warnings.give(noReservation)
	}
}

// repeatSettle goes on until a replica answers. It also returns whether an earlier attempt may have run.
func (k *check) repeatSettle(request *penstockv1.SettleRequest, hasRoom bool) (SettleState, bool, error) {
	client, ctx := k.client, context.Background()
	deadline, from, mayHaveRun := time.Now().Add(client.config.SettleTimeout), k.progress().replica, false
	for waits := 0; k.progress().mayBeOpen(); waits++ {
		if k.progress().isTooOldToRepeat() {
			return "", false, fmt.Errorf("%w: the reply to its check was lost", ErrUnsettled)
		}
		// Neither the breakers nor the retry budget hold a settle back.
		at, _ := client.choose(from)
		var failed *failure
		if request.Reservation = k.progress().reservation; request.Reservation == "" {
			// The check's reply was lost, and repeating it gives the reservation.
			if _, failed = k.attempt(ctx, at); !k.progress().isInDoubt() {
				from = at
				continue
			} else if failed == nil {
				failed = &failure{storeFailed, "its store is away"}
			}
		} else {
			answer := &penstockv1.SettleResponse{}
			if failed = client.send(ctx, at, penstockv1.Limiter_Settle_FullMethodName, request, answer); failed == nil {
				if answer.Warning != nil {
					client.warnings.give(*answer.Warning)
				}
				return SettleState(answer.State), mayHaveRun, nil
			} else if failed.kind == refused {
				return "", false, fmt.Errorf("%w: %s", ErrRefused, failed.cause)
			}
			mayHaveRun = mayHaveRun || failed.kind != notSent
		}
		if !hasRoom {
			return "", false, fmt.Errorf("%w: %d other settles are waiting, and %s", ErrUnsettled, mostSettles, failed.cause)
		}
		time.Sleep(min(backoff(waits), time.Until(deadline)))
		if !time.Now().Before(deadline) {
			return "", false, fmt.Errorf("%w: %s", ErrUnsettled, failed.cause)
		}
		from = at + 1
	}
	return NoReservation, false, nil
}
