//! The released items of `farnode-provider-kit`. This file never changes; see main.rs.

use std::{fmt::Debug, pin::Pin, sync::Arc, time::Duration};

use farnode_proto::{object::Key, provider as proto};
use farnode_provider_kit::{
    Backend, CrashLoop, Ledger, Part, Reporter, Status, async_trait, logs, streams,
};
use farnode_server::Server;
use futures::{Stream, stream::BoxStream};
use jiff::Timestamp;

// farnode_provider_kit

use farnode_provider_kit::{Status as _, async_trait as _};
const _: fn(Server, Ledger, Arc<dyn Backend>) -> Server = farnode_provider_kit::mount;

// farnode_provider_kit::Backend

/// Has only the required methods, so it fails to compile if another becomes required.
struct MinimalBackend;

#[async_trait]
impl Backend for MinimalBackend {
    fn info(&self) -> proto::GetInfoResponse {
        unimplemented!()
    }

    async fn start(&self, _: proto::Pod, _: &proto::Revision, _: Reporter) -> Result<(), Status> {
        unimplemented!()
    }

    async fn update(&self, _: proto::Pod, _: &proto::Revision) -> Result<(), Status> {
        unimplemented!()
    }

    async fn stop(&self, _: &str, _: Duration) -> Result<(), Status> {
        unimplemented!()
    }

    async fn remove(&self, _: &str) -> Result<(), Status> {
        unimplemented!()
    }
}

/// Has every method.
struct FullBackend;

#[async_trait]
impl Backend for FullBackend {
    fn info(&self) -> proto::GetInfoResponse {
        unimplemented!()
    }

    async fn start(&self, _: proto::Pod, _: &proto::Revision, _: Reporter) -> Result<(), Status> {
        unimplemented!()
    }

    async fn update(&self, _: proto::Pod, _: &proto::Revision) -> Result<(), Status> {
        unimplemented!()
    }

    async fn stop(&self, _: &str, _: Duration) -> Result<(), Status> {
        unimplemented!()
    }

    async fn remove(&self, _: &str) -> Result<(), Status> {
        unimplemented!()
    }

    async fn ping(&self) -> Result<(), Status> {
        unimplemented!()
    }

    fn greet(&self, _: &str) -> Result<(), Status> {
        unimplemented!()
    }

    async fn loaded(&self, _: Part) -> Result<(), Status> {
        unimplemented!()
    }

    async fn settle(&self, _: &str) -> Result<(), Status> {
        unimplemented!()
    }

    async fn apply_object(&self, _: Key, _: proto::ApplyObjectRequest) -> Result<(), Status> {
        unimplemented!()
    }

    async fn delete_object(&self, _: Key) -> Result<(), Status> {
        unimplemented!()
    }
}

// farnode_provider_kit::CrashLoop

fn crash_loop_traits()
where
    CrashLoop: Send + Sync,
{
}

const _: Duration = CrashLoop::BASE;
const _: fn(Duration) -> CrashLoop = CrashLoop::new;
const _: fn(&mut CrashLoop, Duration) -> Duration = CrashLoop::after_run;
const _: fn(Duration, &mut proto::ContainerStatus) = CrashLoop::show;

// farnode_provider_kit::Ledger

fn ledger_traits()
where
    Ledger: Clone + Default + Send + Sync,
{
}

const _: fn(&Ledger, proto::Node) = Ledger::offer;
const _: fn(&Ledger, &str) = Ledger::withdraw;
const _: fn(&Ledger, proto::ObjectStatus) = Ledger::show_object;
const _: fn(&Ledger, &str) = Ledger::forget_object;
const _: fn(&Ledger, &str) = Ledger::forget;
const _: fn(&Ledger, &str) -> Option<Reporter> = Ledger::pod;
const _: fn(&Ledger, &str) -> Result<Reporter, tonic::Status> = Ledger::held;
const _: fn(&Ledger, &str) -> Vec<proto::PodStatus> = Ledger::pods_on;

fn ledger_adopt(
    this: &Ledger,
    pod: &proto::Pod,
    revision: proto::Revision,
    known: impl FnOnce(&mut proto::PodStatus),
) -> Reporter {
    Ledger::adopt(this, pod, revision, known)
}

// farnode_provider_kit::Part

fn part_variants() {
    let _: Part = Part::Nodes;
    let _: Part = Part::Pods;
    let _: Part = Part::Objects;
}

fn part_traits()
where
    Part: Clone + Copy + Debug + PartialEq + Send + Sync,
{
}

// farnode_provider_kit::Reporter

fn reporter_traits()
where
    Reporter: Clone + Send + Sync,
{
}

const _: fn(&Reporter) -> proto::PodStatus = Reporter::status;

fn reporter_report(this: &Reporter, change: impl FnOnce(&mut proto::PodStatus)) {
    Reporter::report(this, change)
}

fn reporter_read<T>(this: &Reporter, read: impl FnOnce(&proto::PodStatus) -> T) -> T {
    Reporter::read(this, read)
}

// farnode_provider_kit::logs

const _: fn(&proto::PodStatus, &proto::LogsRequest) -> Result<u32, tonic::Status> = logs::run_of;

// farnode_provider_kit::logs::Entry

fn logs_entry_fields<'a>(this: logs::Entry<'a>) {
    let _: Timestamp = this.time;
    let _: &'a [u8] = this.text;
    let _: bool = this.ends_line;
}

fn logs_entry_traits()
where
    logs::Entry<'static>: Send + Sync,
{
}

// farnode_provider_kit::logs::Renderer

fn logs_renderer_traits()
where
    logs::Renderer: Send + Sync,
{
}

const _: fn(&proto::LogsRequest, u64) -> logs::Renderer = logs::Renderer::new;
const _: fn(&mut logs::Renderer, &logs::Entry<'_>, &mut Vec<u8>) = logs::Renderer::render;

// farnode_provider_kit::streams

fn streams_incoming_alias<T>(alias: streams::Incoming<T>) -> BoxStream<'static, T> {
    alias
}

fn streams_outgoing_alias<T>(
    alias: streams::Outgoing<T>,
) -> BoxStream<'static, Result<T, tonic::Status>> {
    alias
}

const _: fn(
    Arc<dyn streams::Streams>,
) -> proto::stream_provider_server::StreamProviderServer<streams::Service> = streams::service;

// farnode_provider_kit::streams::Service

fn streams_service_traits()
where
    streams::Service: Send + Sync + proto::stream_provider_server::StreamProvider,
{
}

// farnode_provider_kit::streams::Streams

impl streams::Streams for MinimalBackend {}

#[async_trait]
impl streams::Streams for FullBackend {
    async fn logs(&self, _: proto::LogsRequest) -> Result<streams::Outgoing<Vec<u8>>, Status> {
        unimplemented!()
    }

    async fn exec(
        &self,
        _: proto::ProcessStart,
        _: streams::Incoming<proto::process_input::Kind>,
    ) -> Result<streams::Outgoing<proto::process_output::Kind>, Status> {
        unimplemented!()
    }

    async fn attach(
        &self,
        _: proto::ProcessStart,
        _: streams::Incoming<proto::process_input::Kind>,
    ) -> Result<streams::Outgoing<proto::process_output::Kind>, Status> {
        unimplemented!()
    }

    async fn port_forward(
        &self,
        _: String,
        _: u16,
        _: streams::Incoming<Vec<u8>>,
    ) -> Result<streams::Outgoing<Vec<u8>>, Status> {
        unimplemented!()
    }

    async fn stats(&self, _: &str) -> Result<proto::StatsResponse, Status> {
        unimplemented!()
    }
}
