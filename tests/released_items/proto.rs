//! The released items of `farnode-proto`. This file never changes; see main.rs.

use std::{
    fmt::{Debug, Display},
    hash::Hash,
    str::FromStr,
    time::Duration,
};

use farnode_proto::{cache, object, provider, time};
use jiff::Timestamp;

// farnode_proto

const _: &[u8] = farnode_proto::DESCRIPTORS;
const _: usize = farnode_proto::MAX_REQUEST_BYTES;
const _: usize = farnode_proto::MAX_RESPONSE_BYTES;

// farnode_proto::cache::Object

fn cache_object_traits()
where
    cache::Object: Debug,
{
}

// farnode_proto::object::Key

fn object_key_fields(this: object::Key) {
    let _: object::Kind = this.kind;
    let _: String = this.namespace;
    let _: String = this.name;
    let _: String = this.uid;
}

fn object_key_traits()
where
    object::Key: Clone + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync,
    object::Key: FromStr<Err = &'static str>,
{
}

const _: fn(object::Kind, &str, &str) -> object::Key = object::Key::new;
const _: fn(&str, &str, &str) -> object::Key = object::Key::claim;

// farnode_proto::object::Kind

fn object_kind_variants() {
    let _: object::Kind = object::Kind::ConfigMap;
    let _: object::Kind = object::Kind::Secret;
    let _: object::Kind = object::Kind::Service;
    let _: object::Kind = object::Kind::EndpointSlice;
    let _: object::Kind = object::Kind::PersistentVolumeClaim;
}

fn object_kind_traits()
where
    object::Kind: Clone + Copy + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send,
    object::Kind: Sync,
{
}

const _: [object::Kind; 5] = object::Kind::ALL;
const _: fn(object::Kind) -> provider::Capability = object::Kind::capability;
const _: fn(object::Kind) -> &'static str = object::Kind::api_version;
const _: fn(object::Kind, Option<&str>) -> String = object::Kind::path;

// farnode_proto::provider::ApplyObjectRequest

fn provider_apply_object_request_traits()
where
    provider::ApplyObjectRequest: Debug,
{
}

// farnode_proto::provider::Capability

const _: fn(provider::Capability) -> String = provider::Capability::label;

// farnode_proto::provider::Container

fn provider_container_traits()
where
    provider::Container: Debug,
{
}

// farnode_proto::provider::ContainerStatus

const _: fn(&str) -> provider::ContainerStatus = provider::ContainerStatus::new;
const _: fn(&provider::ContainerStatus) -> Option<&provider::ContainerRunning> =
    provider::ContainerStatus::running;
const _: fn(&provider::ContainerStatus) -> Option<&provider::ContainerTerminated> =
    provider::ContainerStatus::terminated;
const _: fn(&mut provider::ContainerStatus, &str, String) = provider::ContainerStatus::wait;
const _: fn(&mut provider::ContainerStatus) = provider::ContainerStatus::start;
const _: fn(&mut provider::ContainerStatus, i32, &str, String) =
    provider::ContainerStatus::terminate;

// farnode_proto::provider::EnvVar

fn provider_env_var_traits()
where
    provider::EnvVar: Debug,
{
}

// farnode_proto::provider::ExecAction

fn provider_exec_action_traits()
where
    provider::ExecAction: Debug,
{
}

// farnode_proto::provider::File

fn provider_file_traits()
where
    provider::File: Debug,
{
}

// farnode_proto::provider::GetInfoResponse

const _: fn(&provider::GetInfoResponse, provider::Capability) -> bool =
    provider::GetInfoResponse::can;
const _: fn(&provider::GetInfoResponse) -> bool = provider::GetInfoResponse::takes_objects;

// farnode_proto::provider::HttpAction

fn provider_http_action_traits()
where
    provider::HttpAction: Debug,
{
}

// farnode_proto::provider::ImagePullSecret

fn provider_image_pull_secret_traits()
where
    provider::ImagePullSecret: Debug,
{
}

// farnode_proto::provider::LogsResponse

fn provider_logs_response_traits()
where
    provider::LogsResponse: Debug,
{
}

// farnode_proto::provider::Pod

fn provider_pod_traits()
where
    provider::Pod: Debug,
{
}

const _: fn(&provider::Pod, &str, &[String]) -> String = provider::Pod::complete;
const _: fn(&mut provider::Pod, &provider::Pod) = provider::Pod::inherit;

fn provider_pod_all_containers(
    this: &provider::Pod,
) -> impl Iterator<Item = &provider::Container> + Clone {
    provider::Pod::all_containers(this)
}

// farnode_proto::provider::PodStatus

const _: fn(&mut provider::PodStatus, bool, &str, String) = provider::PodStatus::add_event;

// farnode_proto::provider::PortForwardRequest

fn provider_port_forward_request_traits()
where
    provider::PortForwardRequest: Debug,
{
}

// farnode_proto::provider::PortForwardResponse

fn provider_port_forward_response_traits()
where
    provider::PortForwardResponse: Debug,
{
}

// farnode_proto::provider::ProcessInput

fn provider_process_input_traits()
where
    provider::ProcessInput: Debug,
{
}

// farnode_proto::provider::ProcessOutput

fn provider_process_output_traits()
where
    provider::ProcessOutput: Debug,
{
}

// farnode_proto::provider::ProcessStart

fn provider_process_start_traits()
where
    provider::ProcessStart: Debug,
{
}

// farnode_proto::provider::RestartPolicy

const _: fn(provider::RestartPolicy, i32) -> bool = provider::RestartPolicy::restarts_after;

// farnode_proto::provider::process_input::Kind

fn provider_process_input_kind_traits()
where
    Option<provider::ProcessInput>: From<provider::process_input::Kind>,
{
}

// farnode_proto::provider::process_output::Kind

fn provider_process_output_kind_traits()
where
    Option<provider::ProcessOutput>: From<provider::process_output::Kind>,
{
}

// farnode_proto::time

use farnode_proto::time::{ProtoDuration as _, ProtoTimestamp as _};
const _: fn(Duration) -> prost_types::Duration = time::from_duration;
const _: fn(Timestamp) -> prost_types::Timestamp = time::from_timestamp;
const _: fn() -> prost_types::Timestamp = time::now;
const _: fn(Option<prost_types::Duration>) -> Duration = time::to_duration;
const _: fn(Option<prost_types::Timestamp>) -> Option<Timestamp> = time::to_timestamp;
