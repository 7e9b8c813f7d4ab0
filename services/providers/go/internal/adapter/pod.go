package adapter

import (
	"errors"
	"log/slog"
	"math"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"farnode.dev/provider/internal/state"
	"farnode.dev/provider/internal/translate"
	pb "farnode.dev/provider/providerv1"
)

const keptWarnings = 16

// pod is what the adapter holds for one UID. Its lock is never held during a call to the provider, which may notify
// from within any call.
type pod struct {
	adapter *Adapter
	uid     string
	// key is the provider's name for it.
	key types.NamespacedName
	// inherited is set if an earlier process handed the pod to the provider.
	inherited bool

	wake chan struct{}
	// tried closes after the first attempt to create it, and forgotten once nothing of it is left.
	tried, forgotten chan struct{}

	mu sync.Mutex
	view
}

// view is a pod at one moment. What it points to is replaced, never changed.
type view struct {
	state.Record
	manifest *corev1.Pod
	// listed is set once ApplyPod has accepted the pod. Until then, a failure becomes the refusal and leaves no trace.
	listed  bool
	refusal error
	// notifications counts the provider's notifications, so that a poll cannot overwrite a newer one.
	notifications uint64
	// unverifiedEnd is a terminal status that was notified without the pod's UID, and is yet to be confirmed.
	// unverifiedEndAt is when the last one came, and stays when unverifiedEnd is cleared.
	unverifiedEnd   *corev1.PodStatus
	unverifiedEndAt time.Time
	// savingLogs is open while its logs are being saved.
	savingLogs chan struct{}
}

func (a *Adapter) newPod(record state.Record, manifest *corev1.Pod, listed bool) *pod {
	return &pod{
		adapter:   a,
		uid:       record.UID,
		key:       types.NamespacedName{Namespace: manifest.Namespace, Name: manifest.Name},
		wake:      make(chan struct{}, 1),
		tried:     make(chan struct{}),
		forgotten: make(chan struct{}),
		view:      view{Record: record, manifest: manifest, listed: listed},
	}
}

// current returns a copy of the pod's current view.
func (p *pod) current() view {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.view
}

// wakeWorker has the pod's worker take its next step at once.
func (p *pod) wakeWorker() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// commit makes a change that takes effect only once it is on disk. After an error, nothing has changed.
func (p *pod) commit(change func(*view)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := p.view
	change(&next)
	if err := p.save(next); err != nil {
		return status.Errorf(codes.Unavailable, "cannot record the pod: %v", err)
	}
	p.show(next)
	return nil
}

// commitEnding is commit for a step towards the pod's end, which a full disk must not hold up. If the
// adapter restarts before the disk has room, sync asks for that end again.
func (p *pod) commitEnding(change func(*view)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := p.view
	change(&next)
	err := p.save(next)
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		slog.Error("cannot record a pod's end", "pod", p.key, "error", err)
	} else if err != nil {
		return status.Errorf(codes.Unavailable, "cannot record the pod: %v", err)
	}
	p.show(next)
	return nil
}

// note makes a change that has happened already, and so takes effect even if it cannot be stored.
func (p *pod) note(change func(*view)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := p.view
	change(&next)
	// Most polls bring nothing new, and are not worth a write.
	progress := func(v view) [5]bool { return [...]bool{v.Attempted, v.Created, v.Seen, v.Outdated, v.Gone} }
	if progress(next) != progress(p.view) || !next.AttemptedAt.Equal(p.AttemptedAt) || !proto.Equal(next.report(), p.report()) {
		if err := p.save(next); err != nil && p.adapter.ctx.Err() == nil {
			slog.Error("cannot record a pod's state", "pod", p.key, "error", err)
		}
	}
	p.show(next)
}

func (p *pod) save(next view) error {
	// After Close, the directory may be another process's.
	if ctx := p.adapter.ctx; ctx.Err() != nil {
		return ctx.Err()
	}
	if p.Gone && p.Removed {
		return nil
	}
	if next.manifest != p.manifest {
		if err := p.adapter.dir.SavePod(next.manifest); err != nil {
			return err
		}
	}
	return p.adapter.dir.SaveRecord(next.Record)
}

// show makes a view the current one, for watchers and for the provider's pod lister.
func (p *pod) show(next view) {
	a, wasGone := p.adapter, p.Gone
	p.view = next
	// The cache fails only for objects without metadata.
	if !p.Gone {
		_ = a.podCache.Update(p.forProvider())
	} else if !wasGone {
		_ = a.podCache.Delete(p.manifest)
		a.index.releaseName(p)
	}
	if p.listed && !p.Removed {
		a.pods.Set(p.uid, p.report())
	} else {
		a.pods.Delete(p.uid)
	}
}

func (v *view) revision() *pb.Revision {
	revision := &pb.Revision{}
	if proto.Unmarshal(v.Revision, revision) != nil {
		return unknownRevision()
	}
	return revision
}

// unknownRevision has no digest, so farnode sends the next.
func unknownRevision() *pb.Revision { return &pb.Revision{Number: 1} }

func (v *view) report() *pb.PodStatus {
	report := translate.Status(v.manifest, &v.Status, !v.KillAt.IsZero())
	report.Uid, report.Namespace, report.Name, report.NodeName = v.UID, v.manifest.Namespace, v.Name, v.manifest.Spec.NodeName
	report.Revision = v.revision()
	// A pod that was told to stop is reported as stopped once its logs are saved. Any other has
	// been reported so already, and that is final.
	if v.savingLogs != nil && !v.KillAt.IsZero() {
		report.Stopped = false
	}
	for _, container := range report.Containers {
		container.RestartCount += v.Restarts[container.Name]
	}
	for _, warning := range v.Warnings {
		report.Events = append(report.Events, &pb.PodEvent{Sequence: warning.Sequence, Reason: warning.Reason, Message: warning.Message, Warning: true})
	}
	return report
}

// forProvider is the pod as the API server would show it. It is a copy, since providers change and keep what they get.
func (v *view) forProvider() *corev1.Pod {
	pod := v.manifest.DeepCopy()
	v.Status.DeepCopyInto(&pod.Status)
	if pod.Status.Phase == "" {
		pod.Status.Phase = corev1.PodPending
	}
	killAt := v.KillAt
	if v.Deleted && killAt.IsZero() {
		// The pod has ended, so what still runs of it gets no grace.
		killAt = time.Now()
	}
	if !killAt.IsZero() {
		seconds := int64(math.Ceil(max(time.Until(killAt), 0).Seconds()))
		pod.DeletionTimestamp = &metav1.Time{Time: killAt}
		// Providers read one or the other.
		pod.DeletionGracePeriodSeconds, pod.Spec.TerminationGracePeriodSeconds = new(seconds), new(seconds)
	}
	return pod
}

// observe takes in a status from the provider. An end is final.
func (v *view) observe(reported *corev1.PodStatus) {
	if !v.Ended() && !v.Gone {
		v.Status = *reported.DeepCopy()
	}
}

// created marks the pod as created. It drops the error of an earlier attempt from the status, unless the provider's
// own status has replaced that.
func (v *view) created() {
	v.Attempted, v.Created = true, true
	if v.Status.Phase == "" {
		v.Status.Reason, v.Status.Message = "", ""
	}
}

// fail ends a pod whose end the provider has not reported.
func (v *view) fail(reason, message string) {
	if !v.Ended() {
		v.Status.Phase, v.Status.Reason, v.Status.Message = corev1.PodFailed, reason, message
	}
}

// killBy brings the kill forward, never back.
func (v *view) killBy(at time.Time) {
	if v.KillAt.IsZero() || at.Before(v.KillAt) {
		v.KillAt = at
	}
}

func (v *view) warn(reason string, err error) {
	warning := state.Warning{Sequence: 1, Reason: reason, Message: translate.Text(err.Error())}
	if count := len(v.Warnings); count > 0 {
		last := v.Warnings[count-1]
		if last.Reason == reason && last.Message == warning.Message {
			return
		}
		warning.Sequence = last.Sequence + 1
	}
	v.Warnings = append(slices.Clone(v.Warnings[max(len(v.Warnings)-keptWarnings+1, 0):]), warning)
}

// notified is the callback of NotifyPods.
func (a *Adapter) notified(reported *corev1.Pod) {
	p := a.index.named(reported.Namespace, reported.Name)
	if p == nil {
		return
	}
	// The notification can be about an earlier pod of that name. A UID that the adapter has never seen is one that
	// the back end made up, and does not tell which pod is meant.
	if uid := string(reported.UID); uid != p.uid && (a.index.withUID(uid) != nil || a.tombstones.Covers(uid)) {
		return
	}
	ended := false
	p.note(func(v *view) {
		switch {
		case !v.Attempted:
		// An end is final, so one that could be an earlier pod's is left to the worker to confirm.
		case uidOf(reported) != p.uid && isTerminal(&reported.Status):
			v.unverifiedEnd, v.unverifiedEndAt, ended = reported.Status.DeepCopy(), time.Now(), true
		default:
			v.observe(&reported.Status)
			v.notifications++
			ended = v.Ended()
		}
	})
	if ended {
		p.wakeWorker()
	}
}
