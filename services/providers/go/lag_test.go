package provider_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	pb "farnode.dev/provider/providerv1"
)

// lagging answers from an old listing until it has caught up.
type lagging struct {
	*plain
	old      *plain
	caughtUp atomic.Bool
	asked    atomic.Int32
}

func newLagging() *lagging { return &lagging{plain: newPlain(), old: newPlain()} }

func (f *lagging) listing() *plain {
	if f.asked.Add(1); f.caughtUp.Load() {
		return f.plain
	}
	return f.old
}

func (f *lagging) GetPod(ctx context.Context, namespace, name string) (*corev1.Pod, error) {
	return f.listing().GetPod(ctx, namespace, name)
}

func (f *lagging) GetPodStatus(ctx context.Context, namespace, name string) (*corev1.PodStatus, error) {
	return f.listing().GetPodStatus(ctx, namespace, name)
}

func (f *lagging) GetPods(ctx context.Context) ([]*corev1.Pod, error) {
	return f.listing().GetPods(ctx)
}

func (f *lagging) DeletePod(ctx context.Context, pod *corev1.Pod) error {
	if !f.caughtUp.Load() {
		return errdefs.NotFound("not here")
	}
	return f.plain.DeletePod(ctx, pod)
}

// catchUp does so once the adapter has had several stale answers.
func (f *lagging) catchUp(t *testing.T) {
	t.Helper()
	f.asked.Store(0)
	eventually(t, "stale answers", func() bool { return f.asked.Load() > 5 })
	f.caughtUp.Store(true)
}

// servePatiently has the default listing lag, which outlasts a test.
func servePatiently(t *testing.T, backend *lagging) *served {
	config := newConfig(t)
	config.ListingLag = 0
	return serveWith(t, config, backend, nil)
}

func succeeded(uid types.UID) *corev1.Pod {
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}}}
	pod.Namespace, pod.Name, pod.UID = "ns", "p", uid
	return exit(running(pod), 0)
}

func TestAnEndedPodThatKeepsItsNameIsNotTakenForItsSuccessor(t *testing.T) {
	for _, uid := range []types.UID{"old", ""} {
		backend := newPlain()
		var refusals atomic.Int32
		backend.before = func(string, *corev1.Pod) error {
			if refusals.Add(1) == 1 {
				return errors.New("already exists")
			}
			return nil
		}
		s := serve(t, backend)
		backend.put("p", succeeded(uid))
		s.start(sample("new", "p", never))
		equal(t, backend.history(), "create p, create p")
	}
}

func TestAStaleListingOfThePredecessorDoesNotEndANewPod(t *testing.T) {
	backend := newLagging()
	s := servePatiently(t, backend)
	backend.old.put("p", succeeded("old"))
	must(t, s.apply(sample("new", "p", never), 1))
	backend.catchUp(t)
	equal(t, s.await("new", isRunning).Stopped, false)
}

func TestACreationThatTimedOutAndIsNotListedYetIsNotRepeated(t *testing.T) {
	backend := newLagging()
	backend.before = func(_ string, pod *corev1.Pod) error {
		backend.put(pod.Name, running(pod))
		return context.DeadlineExceeded
	}
	s := servePatiently(t, backend)
	must(t, s.apply(sample("1", "p", never), 1))
	s.await("1", func(pod *pb.PodStatus) bool { return pod.Reason == "ProviderFailed" })
	backend.catchUp(t)
	s.await("1", isRunning)
	equal(t, backend.history(), "create p")
}

func TestARestartWaitsForANewPodToBeListed(t *testing.T) {
	backend := newLagging()
	s := servePatiently(t, backend)
	must(t, s.apply(sample("1", "p", never), 1))
	s = s.restart(backend)
	backend.catchUp(t)
	s.await("1", isRunning)
	equal(t, backend.history(), "create p")
}

func TestAPodThatIsStoppedBeforeItIsListedIsDeletedOnceItIs(t *testing.T) {
	backend := newLagging()
	s := servePatiently(t, backend)
	must(t, s.apply(sample("1", "p", never), 1))
	s.stop("1", 0)
	backend.catchUp(t)
	s.await("1", isStopped)
	equal(t, backend.history(), "create p, delete p")
}

func TestAnEndWithoutThePodsUIDIsConfirmed(t *testing.T) {
	for _, uid := range []types.UID{"the back end's", ""} {
		backend := &notifying{plain: newPlain()}
		s := serve(t, backend)
		s.start(sample("new", "p", never))
		backend.notify(succeeded(uid))
		equal(t, isRunning(s.snapshot()["new"]), true)

		ended := exit(succeeded(uid), 3)
		backend.put("p", ended)
		backend.notify(ended)
		equal(t, s.await("new", isStopped).Containers[0].GetTerminated().GetExitCode(), 3)
	}
}

func TestANotifyingProviderThatLosesAPodSilentlyIsFoundOut(t *testing.T) {
	backend := &polled{notifying: &notifying{plain: newPlain()}}
	s := serve(t, backend)
	s.start(sample("1", "p", never))
	eventually(t, "the first poll", backend.answered.Load)
	backend.put("p", nil)
	equal(t, s.await("1", isStopped).Reason, "ProviderLostPod")
}

// polled tells when it has first answered GetPodStatus.
type polled struct {
	*notifying
	answered atomic.Bool
}

func (f *polled) GetPodStatus(ctx context.Context, namespace, name string) (*corev1.PodStatus, error) {
	defer f.answered.Store(true)
	return f.notifying.GetPodStatus(ctx, namespace, name)
}
