package penstock

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	shortestWait  = 50 * time.Millisecond
	longestJitter = 2 * time.Second
)

// jitter returns a random time, up to one that starts at scale and doubles with each earlier wait.
func jitter(scale time.Duration, earlierWaits int) time.Duration {
	longest := min(max(scale, shortestWait), longestJitter) << min(earlierWaits, 8)
	return rand.N(min(longest, longestJitter))
}

// backoff is the wait for when nobody has said how long.
func backoff(earlierWaits int) time.Duration {
	return shortestWait + jitter(2*shortestWait, earlierWaits)
}

func sleep(ctx context.Context, span time.Duration) error {
	select {
	case <-time.After(span):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// retries is what is left of a retry budget.
type retries struct {
	budget    RetryBudget
	mu        sync.Mutex
	left      float64
	countedAt time.Time
}

func (r *retries) countCall() {
	r.add(r.budget.PerCall)
}

// take returns false if no retry is left.
func (r *retries) take() bool {
	return r.add(-1)
}

func (r *retries) add(retries float64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	left := min(r.left+now.Sub(r.countedAt).Seconds()*r.budget.PerSecond, r.budget.Burst) + retries
	if left >= 0 {
		r.left, r.countedAt = left, now
	}
	return left >= 0
}
