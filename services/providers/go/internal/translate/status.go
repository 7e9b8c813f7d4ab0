package translate

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "farnode.dev/provider/providerv1"
)

// Text makes a provider's words fit for a message: one bad byte in a string would fail the whole watch.
func Text(text string) string { return clip(text, 1024) }

func clip(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}

// Status converts what a provider reports, all but the pod's identity. stopping says that farnode asked for its end.
func Status(pod *corev1.Pod, from *corev1.PodStatus, stopping bool) *pb.PodStatus {
	to := &pb.PodStatus{Stopped: from.Phase == corev1.PodSucceeded || from.Phase == corev1.PodFailed, Ips: addresses(from)}
	ready := false
	for _, condition := range from.Conditions {
		holds := condition.Status == corev1.ConditionTrue
		ready = ready || holds && condition.Type == corev1.PodReady
		if holds && condition.Type == corev1.DisruptionTarget {
			to.Disruption = &pb.Disruption{Reason: cmp.Or(Text(condition.Reason), "Disrupted"), Message: Text(condition.Message)}
		}
	}

	reported := slices.Concat(from.InitContainerStatuses, from.ContainerStatuses)
	for _, status := range reported {
		to.Containers = append(to.Containers, container(status))
	}
	// farnode derives the phase from the containers, and some providers report only a phase.
	for i, spec := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if slices.ContainsFunc(reported, func(status corev1.ContainerStatus) bool { return status.Name == spec.Name }) {
			continue
		}
		implied := &pb.ContainerStatus{Name: spec.Name}
		switch runsToEnd := i < len(pod.Spec.InitContainers) && spec.RestartPolicy == nil; {
		case from.Phase == corev1.PodRunning && runsToEnd:
			implied.State = &pb.ContainerStatus_Terminated{Terminated: &pb.ContainerTerminated{}}
		case from.Phase == corev1.PodRunning:
			implied.State = &pb.ContainerStatus_Running{Running: &pb.ContainerRunning{Unready: !ready}}
		}
		to.Containers = append(to.Containers, implied)
	}

	explained := stopping
	for _, status := range to.Containers {
		switch running := status.GetRunning(); {
		case from.Phase == corev1.PodSucceeded && status.GetTerminated() == nil:
			status.State = &pb.ContainerStatus_Terminated{Terminated: &pb.ContainerTerminated{StartedAt: running.GetStartedAt()}}
		case from.Phase == corev1.PodFailed && running != nil:
			status.State = &pb.ContainerStatus_Terminated{Terminated: &pb.ContainerTerminated{
				ExitCode:  137,
				Reason:    "ContainerStatusUnknown",
				Message:   "the provider did not say how the container ended",
				StartedAt: running.StartedAt,
			}}
		}
		explained = explained || status.GetTerminated().GetExitCode() != 0
	}

	// To farnode, a stopped pod with a reason has failed.
	if from.Phase != corev1.PodSucceeded && !(to.Stopped && stopping) {
		to.Reason, to.Message = Text(from.Reason), Text(from.Message)
	}
	if from.Phase == corev1.PodFailed && !explained {
		to.Reason = cmp.Or(to.Reason, "ProviderFailed")
	}
	return to
}

func container(from corev1.ContainerStatus) *pb.ContainerStatus {
	to := &pb.ContainerStatus{
		Name:            Text(from.Name),
		LastTermination: terminated(from.LastTerminationState.Terminated),
		RestartCount:    uint32(max(from.RestartCount, 0)),
		Image:           Text(from.Image),
		ImageId:         Text(from.ImageID),
	}
	if strings.Contains(from.ContainerID, "://") {
		to.ContainerId = Text(from.ContainerID)
	}
	switch state := from.State; {
	case state.Terminated != nil:
		to.State = &pb.ContainerStatus_Terminated{Terminated: terminated(state.Terminated)}
	case state.Running != nil:
		to.State = &pb.ContainerStatus_Running{Running: &pb.ContainerRunning{
			StartedAt: Time(state.Running.StartedAt),
			Starting:  !from.Ready && from.Started != nil && !*from.Started,
			Unready:   !from.Ready,
		}}
	case state.Waiting != nil:
		to.State = &pb.ContainerStatus_Waiting{Waiting: &pb.ContainerWaiting{Reason: Text(state.Waiting.Reason), Message: Text(state.Waiting.Message)}}
	}
	return to
}

func terminated(from *corev1.ContainerStateTerminated) *pb.ContainerTerminated {
	if from == nil {
		return nil
	}
	code := max(from.ExitCode, -from.ExitCode)
	if code == 0 && from.Signal > 0 {
		code = 128 + from.Signal
	}
	return &pb.ContainerTerminated{
		ExitCode:   code,
		Reason:     Text(from.Reason),
		Message:    clip(from.Message, 4096),
		StartedAt:  Time(from.StartedAt),
		FinishedAt: Time(from.FinishedAt),
	}
}

func addresses(from *corev1.PodStatus) (kept []string) {
	texts := []string{from.PodIP}
	for _, ip := range from.PodIPs {
		texts = append(texts, ip.IP)
	}
	families := map[bool]bool{}
	for _, text := range texts {
		ip, err := netip.ParseAddr(text)
		if ip = ip.Unmap(); err == nil && !ip.IsLoopback() && !ip.IsUnspecified() && !families[ip.Is4()] {
			families[ip.Is4()] = true
			kept = append(kept, ip.String())
		}
	}
	return kept
}

// Time returns nil for the zero time.
func Time(from metav1.Time) *timestamppb.Timestamp {
	if from.IsZero() {
		return nil
	}
	return timestamppb.New(from.Time)
}
