package penstock

import (
	"sync/atomic"
)

const mostIdleWorkers = 64

// workers runs attempts on goroutines that are used again. A new goroutine has to grow its stack several times
// inside gRPC, which shows in the time of a check.
type workers struct {
	jobs chan func()
	stop <-chan struct{}
	idle atomic.Int32
}

func (w *workers) run(job func()) {
	select {
	case w.jobs <- job:
	default:
		go w.work(job)
	}
}

func (w *workers) work(job func()) {
	for job != nil {
		job()
		job = nil
		if w.idle.Add(1) <= mostIdleWorkers {
			select {
			case job = <-w.jobs:
			case <-w.stop:
			}
		}
		w.idle.Add(-1)
	}
}
