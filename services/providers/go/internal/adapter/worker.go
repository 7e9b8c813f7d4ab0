package adapter

import (
	"errors"
	"log/slog"
	"math"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"farnode.dev/provider/internal/savedlogs"
	"farnode.dev/provider/internal/translate"
)

const (
	// rest is the wait of a worker that has nothing to do until it is nudged.
	rest = time.Duration(math.MaxInt64)
	// How long a back end may take to list a new pod, or to stop listing one that has ended and was deleted.
	listingLag = time.Minute

	firstRetry, longestRetry = 250 * time.Millisecond, 30 * time.Second
)

// worker makes all the calls that change one pod at the provider.
type worker struct {
	*pod
	*Adapter

	// unconfirmed: the pod is from an earlier process, and the provider has not shown that it still has it.
	unconfirmed bool
	// polled: the provider has answered about the pod since it was created.
	polled    bool
	createdAt time.Time
	// deletedAt is when DeletePod last succeeded, and deletedFor the moment of the kill that it was given.
	deletedAt, deletedFor time.Time
	// unknown: that call said NotFound.
	unknown bool
	saver   *savedlogs.Saver
}

func (p *pod) work() {
	w := &worker{pod: p, Adapter: p.adapter, unconfirmed: p.inherited, createdAt: time.Now()}
	markTried := sync.OnceFunc(func() { close(p.tried) })
	for retry := firstRetry; w.ctx.Err() == nil; {
		wait, err := w.step(p.now())
		markTried()
		if errors.Is(err, errForgotten) {
			return
		}
		if err == nil {
			retry = firstRetry
		} else if w.ctx.Err() == nil {
			slog.Warn("a call for a pod failed", "pod", p.key, "error", translate.Text(err.Error()), "retry", retry)
			wait, retry = retry, min(2*retry, longestRetry)
		}
		select {
		case <-w.ctx.Done():
		case <-p.wake:
		case <-time.After(wait):
		}
	}
}

var errForgotten = errors.New("nothing is left of the pod")

// step does the next thing, and says how long to wait before another.
func (w *worker) step(v view) (time.Duration, error) {
	switch {
	case w.saver != nil && v.Ended():
		w.finishSavingLogs()
		return 0, nil
	case v.Gone && v.Removed:
		if err := w.dir.Forget(w.uid); err != nil {
			return 0, err
		}
		w.index.remove(w.pod)
		close(w.forgotten)
		return 0, errForgotten
	case v.Gone:
		return rest, nil
	case v.Removed || v.Deleted || !v.KillAt.IsZero() && !v.Ended():
		return w.delete(v)
	case v.Ended():
		return rest, nil
	case !v.Created:
		return w.create(v)
	case v.Outdated && !w.unconfirmed:
		// An update that keeps failing must not hide what becomes of the pod.
		if err := w.update(v); err != nil {
			_, pollErr := w.poll()
			return 0, errors.Join(err, pollErr)
		}
		return 0, nil
	}
	return w.poll()
}

func (w *worker) create(v view) (time.Duration, error) {
	existing, err := w.find()
	switch uid := uidOf(existing); {
	case err != nil && v.Attempted:
		return 0, err
	case existing != nil && (v.Attempted || uid == w.uid || uid == "" && !hasEnded(existing)):
		w.unconfirmed = false
		w.note(func(v *view) {
			v.created()
			v.Outdated = translate.NeedsUpdate(existing, v.manifest)
		})
		return 0, nil
	case existing != nil && !hasEnded(existing):
		return w.declined(errors.New("the provider has another pod of this name"), codes.FailedPrecondition)
	case w.unconfirmed:
		w.lose()
		return 0, nil
	}

	err = w.commit(func(next *view) {
		next.Attempted, next.Outdated = true, false
		v = *next
	})
	if err != nil {
		return 0, err
	}
	if !v.KillAt.IsZero() {
		w.note(func(v *view) { v.Attempted = false })
		return 0, nil
	}
	v.Status = corev1.PodStatus{}
	if err = w.provider.CreatePod(w.ctx, v.forProvider()); err == nil {
		w.createdAt, w.polled = time.Now(), false
		w.note((*view).created)
		return 0, nil
	}
	// The call may have taken effect all the same. If so, the next step finds the pod.
	if existing, findErr := w.find(); existing != nil || findErr != nil && !translate.IsInvalid(err) {
		w.note(func(v *view) { v.warn("ProviderFailed", err) })
		return 0, err
	}
	return w.declined(err, codes.Unavailable)
}

// declined deals with an attempt that started nothing.
func (w *worker) declined(err error, code codes.Code) (wait time.Duration, retry error) {
	w.note(func(v *view) {
		v.Attempted = false
		v.Status = corev1.PodStatus{Reason: "ProviderFailed", Message: err.Error()}
		switch {
		case !v.listed:
			v.refusal, v.Gone, v.Removed = translate.Error(err, codes.FailedPrecondition, code), true, true
		case !translate.IsInvalid(err):
			retry = err
		// A failed pod's ReplicaSet would replace it without end. And after a restart, the cause can be an object
		// that has yet to arrive.
		case v.manifest.Spec.RestartPolicy == corev1.RestartPolicyAlways:
			v.Status.Reason, wait = "ProviderRefused", longestRetry
		default:
			v.fail("ProviderRefused", err.Error())
			v.Gone = true
		}
	})
	return wait, retry
}

func (w *worker) update(v view) error {
	err := w.provider.UpdatePod(w.ctx, v.forProvider())
	settled := err == nil || translate.IsInvalid(err)
	w.note(func(next *view) {
		if err != nil {
			next.warn("ProviderUpdateFailed", err)
		}
		next.Outdated = !settled || next.manifest != v.manifest
	})
	if settled {
		return nil
	}
	return err
}

// poll asks about a running pod. One question is enough for a provider that notifies.
func (w *worker) poll() (time.Duration, error) {
	if w.notifies && w.polled {
		return rest, nil
	}
	present, err := w.refresh(w.unconfirmed)
	switch {
	case err != nil:
		return 0, err
	case present && w.unconfirmed:
		w.polled, w.unconfirmed = true, false
		return 0, nil
	case present:
		w.polled = true
	case w.unconfirmed || w.polled || time.Since(w.createdAt) > listingLag:
		w.lose()
		return 0, nil
	}
	return w.options.PollInterval, nil
}

// lose deals with a pod that the provider should have, and does not. If a restart made the provider forget it, and
// it is meant to run for ever, it is created again. Any other could repeat work, and fails.
func (w *worker) lose() {
	w.note(func(v *view) {
		if !w.unconfirmed || v.manifest.Spec.RestartPolicy != corev1.RestartPolicyAlways || v.Ended() {
			v.fail("ProviderLostPod", "the provider no longer has this pod")
			return
		}
		restarts := map[string]uint32{}
		for _, container := range v.report().Containers {
			restarts[container.Name] = container.RestartCount
			if hasRun(container) {
				restarts[container.Name]++
			}
		}
		v.Attempted, v.Created, v.Restarts, v.Status = false, false, restarts, corev1.PodStatus{}
	})
	w.unconfirmed = false
}

// refresh takes in the pod's status, and says whether the provider has the pod. With insist, an error that could
// mean "not found" is looked into.
func (w *worker) refresh(insist bool) (bool, error) {
	w.polling <- struct{}{}
	defer func() { <-w.polling }()
	before := w.now().notifications
	reported, err := w.provider.GetPodStatus(w.ctx, w.key.Namespace, w.key.Name)
	if err != nil && !translate.IsNotFound(err) {
		if insist {
			if existing, findErr := w.find(); existing == nil && findErr == nil {
				return false, nil
			}
		}
		return false, err
	}
	if err != nil || reported == nil {
		return false, nil
	}
	w.note(func(v *view) {
		if v.notifications == before {
			v.observe(reported)
		}
	})
	return true, nil
}

// find returns nil if the provider has no pod of this name. Some say so with a plain error, so their list decides.
func (w *worker) find() (*corev1.Pod, error) {
	found, err := w.provider.GetPod(w.ctx, w.key.Namespace, w.key.Name)
	if found != nil || err == nil || translate.IsNotFound(err) {
		return found, nil
	}
	all, err := w.provider.GetPods(w.ctx)
	for _, found := range all {
		if found != nil && found.Namespace == w.key.Namespace && found.Name == w.key.Name {
			return found, nil
		}
	}
	return nil, err
}

func uidOf(pod *corev1.Pod) string {
	if pod == nil {
		return ""
	}
	return string(pod.UID)
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
