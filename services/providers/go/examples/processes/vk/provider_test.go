package vk

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	corev1 "k8s.io/api/core/v1"
)

// TestMain lets the test binary be the supervisor that the provider starts.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == SuperviseArgument {
		if Supervise(os.Args[2]) != nil {
			os.Exit(1)
		}
		return
	}
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shellPod(script string) *corev1.Pod {
	pod := &corev1.Pod{}
	pod.Namespace, pod.Name = "ns", "p"
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	pod.Spec.Containers = []corev1.Container{{Name: "main", Command: []string{"sh", "-c", script}}}
	return pod
}

func start(t *testing.T, root string) nodeutil.Provider {
	provider, _, err := New(root, nodeutil.ProviderConfig{Node: &corev1.Node{}})
	must(t, err)
	return provider
}

func awaitPhase(t *testing.T, provider nodeutil.Provider, phase corev1.PodPhase) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(tick) {
		status, err := provider.GetPodStatus(t.Context(), "ns", "p")
		must(t, err)
		if status.Phase == phase {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s: the pod is %s", phase, status.Phase)
		}
	}
}

func TestAPodThatWasWrittenDownAndNotStartedRunsOnce(t *testing.T) {
	root := t.TempDir()
	dir := podDir(filepath.Join(root, "ns_p"))
	must(t, os.MkdirAll(dir.work(), 0o700))
	must(t, os.WriteFile(dir.unclaimed(), nil, 0o600))
	must(t, writeJSON(dir.manifest(), shellPod("echo ran >> runs")))

	awaitPhase(t, start(t, root), corev1.PodSucceeded)
	// The process that died may have started a supervisor too.
	must(t, Supervise(string(dir)))
	runs, err := os.ReadFile(filepath.Join(dir.work(), "runs"))
	must(t, err)
	if string(runs) != "ran\n" {
		t.Errorf("got %q, want one run", runs)
	}
}

type noStreams struct{ api.AttachIO }

func (noStreams) TTY() bool              { return false }
func (noStreams) Stdin() io.Reader       { return nil }
func (noStreams) Stdout() io.WriteCloser { return nil }
func (noStreams) Stderr() io.WriteCloser { return nil }

func TestAnExecEndsWithItsContainer(t *testing.T) {
	provider := start(t, t.TempDir())
	must(t, provider.CreatePod(t.Context(), shellPod("until [ -e end ]; do sleep 0.05; done")))
	awaitPhase(t, provider, corev1.PodRunning)

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	words := []string{"sh", "-c", "touch end; sleep 600"}
	err := provider.RunInContainer(ctx, "ns", "p", "main", words, noStreams{})
	if err == nil || ctx.Err() != nil {
		t.Errorf("the command was not killed with its container: %v, %v", err, ctx.Err())
	}
	awaitPhase(t, provider, corev1.PodSucceeded)
}
