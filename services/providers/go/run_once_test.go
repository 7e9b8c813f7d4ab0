package provider_test

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	pb "farnode.dev/provider/providerv1"
)

// slow creates a pod once it is released, unless the call's context has ended by then.
type slow struct {
	*plain
	called  chan struct{}
	release chan struct{}
}

func newSlow() *slow {
	return &slow{plain: newPlain(), called: make(chan struct{}), release: make(chan struct{})}
}

func (f *slow) CreatePod(ctx context.Context, pod *corev1.Pod) error {
	close(f.called)
	<-f.release
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return f.plain.CreatePod(ctx, pod)
}

// stopWhile shuts the adapter down, and calls meanwhile once it has stopped answering.
func (s *served) stopWhile(meanwhile func()) {
	s.cancel()
	eventually(s.t, "the shutdown", func() bool {
		_, err := s.Ping(s.t.Context(), &pb.PingRequest{})
		return err != nil
	})
	meanwhile()
	s.close()
}

func TestACleanStopLetsACreationFinish(t *testing.T) {
	t.Parallel()
	backend := newSlow()
	s := serve(t, backend)
	must(t, s.apply(sample("1", "p", never), 1))
	<-backend.called
	s.stopWhile(func() { close(backend.release) })

	s.restart(backend.plain).await("1", isRunning)
	equal(t, backend.history(), "create p")
}

func TestACreationThatADeathCutOffIsFinishedOnlyIfTheBackEndKeepsItsPods(t *testing.T) {
	t.Parallel()
	backend := newSlow()
	s := serve(t, backend)
	defer close(backend.release)
	must(t, s.apply(sample("1", "p", never), 1))
	<-backend.called

	// A copy of the state is what a death at this instant would leave.
	successor := func(keepsPods bool, backend *plain) *served {
		config := newConfig(t)
		config.KeepsPods = keepsPods
		pods := os.DirFS(filepath.Join(s.config.StateDir, "pods"))
		must(t, os.CopyFS(filepath.Join(config.StateDir, "pods"), pods))
		return serveWith(t, config, backend, nil)
	}
	forgetful := newPlain()
	equal(t, successor(false, forgetful).await("1", isStopped).Reason, "ProviderLostPod")
	equal(t, forgetful.history(), "")

	empty := newPlain()
	successor(true, empty).await("1", isRunning)
	equal(t, empty.history(), "create p")

	ranAlready := newPlain()
	ranAlready.put("p", exit(empty.pod("p"), 0))
	equal(t, successor(true, ranAlready).await("1", isStopped).Reason, "")
	equal(t, ranAlready.history(), "")
}

func TestAPodThatWasCreatedIsNotRepeatedEvenIfTheBackEndBreaksItsPromise(t *testing.T) {
	config := newConfig(t)
	config.KeepsPods = true
	s := serveWith(t, config, newPlain(), nil)
	s.start(sample("1", "p", never))
	empty := newPlain()
	equal(t, s.restart(empty).await("1", isStopped).Reason, "ProviderLostPod")
	equal(t, empty.history(), "")
}

func TestALostPodThatTurnsUpAgainIsDeleted(t *testing.T) {
	backend := newPlain()
	s := serve(t, backend)
	s.start(sample("1", "p", never))
	pod := backend.pod("p")
	backend.put("p", nil)
	s.await("1", isStopped)

	backend.put("p", pod)
	eventually(t, "the deletion", func() bool { return backend.pod("p") == nil })
	equal(t, s.await("1", isStopped).Reason, "ProviderLostPod")
}

func TestAFailedPodWithARunningContainerIsDeletedAndKeepsItsLogs(t *testing.T) {
	backend := &notifying{plain: newPlain()}
	s := serve(t, backend)
	var stoppedAtDeletion atomic.Bool
	graces := make(chan int64, 1)
	backend.before = func(call string, pod *corev1.Pod) error {
		if call == "delete" {
			stoppedAtDeletion.Store(s.snapshot()["1"].Stopped)
			graces <- *pod.DeletionGracePeriodSeconds
		}
		return nil
	}
	pod := sample("1", "p", never)
	pod.Containers = append(pod.Containers, &pb.Container{Name: "other", Image: "a"})
	s.start(pod)

	failed := exit(backend.pod("p"), 3)
	backend.put("p", failed)
	backend.notify(failed)
	eventually(t, "the deletion", func() bool { return backend.pod("p") == nil })
	equal(t, <-graces, 0)
	equal(t, stoppedAtDeletion.Load(), true)
	equal(t, s.await("1", isStopped).Containers[0].GetTerminated().GetExitCode(), 3)
	equal(t, s.logs(&pb.LogsRequest{Uid: "1"}), "one\ntwo\n")
}
