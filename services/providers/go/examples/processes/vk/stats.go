package vk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	dto "github.com/prometheus/client_model/go"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// GetStatsSummary reads the use of each container's first process.
func (p *Provider) GetStatsSummary(ctx context.Context) (*stats.Summary, error) {
	pods, err := p.GetPods(ctx)
	summary := &stats.Summary{}
	for _, pod := range pods {
		used := stats.PodStats{PodRef: stats.PodReference{Namespace: pod.Namespace, Name: pod.Name}}
		for _, container := range pod.Status.ContainerStatuses {
			pid := strings.TrimPrefix(container.ContainerID, "process://")
			var nanoseconds, size, resident uint64
			if container.State.Running == nil || scan(pid, "schedstat", &nanoseconds) != nil || scan(pid, "statm", &size, &resident) != nil {
				continue
			}
			used.Containers = append(used.Containers, stats.ContainerStats{
				Name:      container.Name,
				StartTime: container.State.Running.StartedAt,
				CPU:       &stats.CPUStats{Time: metav1.Now(), UsageCoreNanoSeconds: &nanoseconds},
				Memory:    &stats.MemoryStats{Time: metav1.Now(), WorkingSetBytes: new(resident * uint64(os.Getpagesize()))},
			})
		}
		summary.Pods = append(summary.Pods, used)
	}
	return summary, err
}

// GetMetricsResource is required by nodeutil.Provider. The same figures are in the summary.
func (p *Provider) GetMetricsResource(context.Context) ([]*dto.MetricFamily, error) {
	return nil, errors.ErrUnsupported
}

func scan(pid, file string, into ...any) error {
	data, err := os.ReadFile("/proc/" + pid + "/" + file)
	if err == nil {
		_, err = fmt.Sscan(string(data), into...)
	}
	return err
}
