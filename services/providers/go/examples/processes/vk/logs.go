package vk

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"os"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node/api"
)

const stampLayout = "2006-01-02T15:04:05.000000000Z "

// stamper begins each line of a log with its time.
type stamper struct {
	file    *os.File
	midLine bool
}

func (s *stamper) Write(data []byte) (int, error) {
	var stamped []byte
	for line := range bytes.Lines(data) {
		if !s.midLine {
			stamped = time.Now().UTC().AppendFormat(stamped, stampLayout)
		}
		stamped, s.midLine = append(stamped, line...), line[len(line)-1] != '\n'
	}
	_, err := s.file.Write(stamped)
	return len(data), err
}

func (p *Provider) GetContainerLogs(ctx context.Context, namespace, pod, container string, options api.ContainerLogOpts) (io.ReadCloser, error) {
	dir := p.dir(namespace, pod)
	status := dir.container(container)
	if status == nil {
		return nil, errdefs.NotFoundf("container %s has not started", container)
	}
	run := status.RestartCount
	if options.Previous && status.State.Waiting == nil {
		run--
	}
	file, err := os.Open(dir.log(container, run))
	if err != nil {
		return nil, notFound(err)
	}
	skip := 0
	if options.Tail > 0 {
		all, _ := os.ReadFile(file.Name())
		for range bytes.Lines(all) {
			skip++
		}
		skip -= options.Tail
	}
	growing := func() bool {
		now := dir.container(container)
		return options.Follow && ctx.Err() == nil && now != nil && now.RestartCount == run && now.State.Running != nil
	}

	reader, writer := io.Pipe()
	go func() {
		defer file.Close()
		log := bufio.NewReader(follower{file, growing})
		for stamp := make([]byte, len(stampLayout)); ; skip-- {
			if _, err := io.ReadFull(log, stamp); err != nil {
				writer.Close()
				return
			}
			line, _ := log.ReadBytes('\n')
			if at, _ := time.Parse(stampLayout, string(stamp)); skip > 0 || at.Before(options.SinceTime) {
				continue
			}
			if options.Timestamps {
				line = append(bytes.Clone(stamp), line...)
			}
			if _, err := writer.Write(line); err != nil {
				return
			}
		}
	}()
	return reader, nil
}

// follower reads a file to its end, which is only once it has stopped growing.
type follower struct {
	file    *os.File
	growing func() bool
}

func (f follower) Read(into []byte) (int, error) {
	for ; ; time.Sleep(tick) {
		growing := f.growing()
		if n, err := f.file.Read(into); err != io.EOF || !growing {
			return n, err
		}
	}
}
