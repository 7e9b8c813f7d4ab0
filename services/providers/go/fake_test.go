package provider_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	corev1 "k8s.io/api/core/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// virtual-kubelet's mock is under cmd/virtual-kubelet/internal, which Go lets no other module import. These fakes
// have the habits of it that matter here: see notifying.

// plain is the least that a provider can be. Its pods run at once, and vanish when they are deleted.
type plain struct {
	mu    sync.Mutex
	pods  map[string]*corev1.Pod
	calls []string
	// before runs ahead of CreatePod, UpdatePod and DeletePod, and can delay or fail them.
	before func(call string, pod *corev1.Pod) error
	// vague: an unknown pod gets an ordinary error.
	vague bool
}

func newPlain() *plain { return &plain{pods: map[string]*corev1.Pod{}} }

func (f *plain) call(name string, pod *corev1.Pod, effect func()) error {
	f.mu.Lock()
	f.calls = append(f.calls, name+" "+pod.Name)
	f.mu.Unlock()
	if f.before != nil {
		if err := f.before(name, pod); err != nil {
			return err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	effect()
	return nil
}

func (f *plain) history() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return strings.Join(f.calls, ", ")
}

func running(pod *corev1.Pod) *corev1.Pod {
	pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: "192.0.2.8"}
	for _, container := range pod.Spec.Containers {
		state := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
		pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, corev1.ContainerStatus{Name: container.Name, Ready: true, State: state})
	}
	return pod
}

func exit(pod *corev1.Pod, code int32) *corev1.Pod {
	if pod.Status.Phase = corev1.PodFailed; code == 0 {
		pod.Status.Phase = corev1.PodSucceeded
	}
	pod.Status.ContainerStatuses[0].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code}}
	return pod
}

func (f *plain) CreatePod(_ context.Context, pod *corev1.Pod) error {
	return f.call("create", pod, func() { f.pods[pod.Name] = running(pod).DeepCopy() })
}

func (f *plain) UpdatePod(_ context.Context, pod *corev1.Pod) error {
	return f.call("update", pod, func() { f.pods[pod.Name].Spec, f.pods[pod.Name].Labels = pod.Spec, pod.Labels })
}

func (f *plain) DeletePod(_ context.Context, pod *corev1.Pod) error {
	return f.call("delete", pod, func() { delete(f.pods, pod.Name) })
}

func (f *plain) GetPod(_ context.Context, _, name string) (*corev1.Pod, error) {
	if pod := f.pod(name); pod != nil {
		return pod, nil
	}
	if f.vague {
		return nil, fmt.Errorf("no %s here", name)
	}
	return nil, fmt.Errorf("looking for %s: %w", name, errdefs.NotFound("not here"))
}

func (f *plain) GetPodStatus(ctx context.Context, namespace, name string) (*corev1.PodStatus, error) {
	pod, err := f.GetPod(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	return &pod.Status, nil
}

func (f *plain) GetPods(context.Context) (pods []*corev1.Pod, _ error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, pod := range f.pods {
		pods = append(pods, pod.DeepCopy())
	}
	return pods, nil
}

func (f *plain) pod(name string) *corev1.Pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pods[name].DeepCopy()
}

// put makes a change behind the adapter's back. A nil pod deletes.
func (f *plain) put(name string, pod *corev1.Pod) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.pods[name] = pod; pod == nil {
		delete(f.pods, name)
	}
}

// notifying calls back from within its calls, writes to the pods that it is given, counts on their status being
// the one that it last reported, gives a reason for a success, and reports CPU only as a rate.
type notifying struct {
	*plain
	notify func(*corev1.Pod)
}

func (f *notifying) NotifyPods(_ context.Context, notify func(*corev1.Pod)) { f.notify = notify }

func (f *notifying) CreatePod(ctx context.Context, pod *corev1.Pod) error {
	err := f.plain.CreatePod(ctx, pod)
	f.notify(pod)
	return err
}

func (f *notifying) UpdatePod(ctx context.Context, pod *corev1.Pod) error {
	f.notify(pod)
	return f.plain.UpdatePod(ctx, pod)
}

func (f *notifying) DeletePod(ctx context.Context, pod *corev1.Pod) error {
	err := f.plain.DeletePod(ctx, pod)
	pod.Status.Reason = "Deleted"
	f.notify(exit(pod, 0))
	return err
}

func (f *notifying) GetContainerLogs(ctx context.Context, namespace, name, _ string, options api.ContainerLogOpts) (io.ReadCloser, error) {
	if _, err := f.GetPod(ctx, namespace, name); err != nil {
		return nil, err
	}
	lines := []string{"one\n", "two\n"}
	if options.Timestamps {
		lines = slices.Concat([]string{"2001-01-01T00:00:01Z "}, lines[:1], []string{"2001-01-01T00:00:02Z "}, lines[1:])
	}
	return io.NopCloser(strings.NewReader(strings.Join(lines, ""))), nil
}

func (f *notifying) GetStatsSummary(ctx context.Context) (*stats.Summary, error) {
	pods, err := f.GetPods(ctx)
	summary := &stats.Summary{}
	for _, pod := range pods {
		summary.Pods = append(summary.Pods, stats.PodStats{
			PodRef: stats.PodReference{Namespace: pod.Namespace, Name: pod.Name},
			Containers: []stats.ContainerStats{{
				Name:      "main",
				StartTime: pod.CreationTimestamp,
				CPU:       &stats.CPUStats{UsageNanoCores: new(uint64(5e8))},
				Memory:    &stats.MemoryStats{UsageBytes: new(uint64(4096))},
			}},
		})
	}
	return summary, err
}
