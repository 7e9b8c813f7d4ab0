//! The released items of `farnode-clients`. This file never changes; see main.rs.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::{Debug, Display},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use farnode_clients::{Hangup, Requests, cache, provider, standing};
use farnode_kube::{names::ProviderName, report::Standing};
use farnode_proto::{
    cache::{Object, Selector},
    provider as proto,
};
use farnode_server::{Address, AddressError, Connection};
use futures::{Stream, stream::BoxStream};
use tonic::{Status, transport::Channel};

// farnode_clients

async fn check_health(channel: Channel, service: &str, deadline: Duration) -> Result<(), Status> {
    farnode_clients::check_health(channel, service, deadline).await
}

async fn connect(address: &Address, identity: &str) -> Result<Channel, Status> {
    farnode_clients::connect(address, identity).await
}

async fn is_serving(address: &Address) -> bool {
    farnode_clients::is_serving(address).await
}

async fn over(connection: Connection, authority: &str) -> std::io::Result<(Channel, Hangup)> {
    farnode_clients::over(connection, authority).await
}

async fn within<Q, R, F>(
    deadline: Duration,
    request: Q,
    call: impl FnOnce(tonic::Request<Q>) -> F,
) -> Result<R, Status>
where
    F: Future<Output = Result<tonic::Response<R>, Status>>,
{
    farnode_clients::within(deadline, request, call).await
}

// farnode_clients::Hangup

fn hangup_traits()
where
    Hangup: Send + Sync,
{
}

// farnode_clients::Requests

fn requests_fields<T>(this: Requests<T>) {
    let _: BoxStream<'static, T> = this.0;
}

fn requests_traits()
where
    Requests<String>: Send + Stream<Item = String>,
{
}

// farnode_clients::cache

const _: fn(&Address, Selector) -> BoxStream<'static, cache::Update> = cache::follow;

async fn cache_get(
    address: &Address,
    kind: &str,
    namespace: &str,
    name: &str,
) -> Result<Object, Status> {
    cache::get(address, kind, namespace, name).await
}

const _: fn(&str, &str) -> Selector = cache::select;

// farnode_clients::cache::Update

fn cache_update_variants() {
    let _: fn(Vec<Object>) -> cache::Update = cache::Update::Snapshot;
    let _: fn(Object) -> cache::Update = cache::Update::Applied;
    let _: fn(Object) -> cache::Update = cache::Update::Deleted;
    let _: fn(Object) -> cache::Update = cache::Update::Left;
    let _: fn(bool) -> cache::Update = cache::Update::Current;
}

fn cache_update_traits()
where
    cache::Update: Debug + Send + Sync,
{
}

// farnode_clients::provider

fn provider_entries_alias<T>(alias: provider::Entries<T>) -> HashMap<String, Option<T>> {
    alias
}

const _: fn(&[provider::Provider], bool) -> Result<(), provider::ProvidersError> = provider::check;

async fn provider_snapshot<P: provider::Page>(
    opening: impl Future<Output = Result<provider::Watch<P>, Status>>,
) -> Result<(provider::Watch<P>, provider::Entries<P::Item>), Status> {
    provider::snapshot(opening).await
}

// farnode_clients::provider::Page

#[derive(prost::Message)]
struct UserPage {}

impl provider::Page for UserPage {
    type Item = proto::Node;
    const LIMIT: usize = 1;

    fn key(_: &proto::Node) -> &str {
        unimplemented!()
    }

    fn into_parts(self) -> (Vec<proto::Node>, Vec<String>, bool) {
        unimplemented!()
    }
}

fn provider_page_impls()
where
    proto::WatchNodesResponse: provider::Page<Item = proto::Node>,
    proto::WatchPodsResponse: provider::Page<Item = proto::PodStatus>,
    proto::WatchObjectsResponse: provider::Page<Item = proto::ObjectStatus>,
{
}

// farnode_clients::provider::Provider

fn provider_provider_fields(this: provider::Provider) {
    let _: ProviderName = this.name;
    let _: Address = this.address;
}

fn provider_provider_traits()
where
    provider::Provider: Clone + Debug + PartialEq + Send + Sync + FromStr<Err = String>,
{
}

const _: fn(&provider::Provider) -> String = provider::Provider::identity;

async fn provider_provider_keep_connected<F>(
    this: &provider::Provider,
    cluster_id: &str,
    work: impl Fn(provider::Session) -> F,
    lost: impl Fn(&Status),
) where
    F: Future<Output = Status>,
{
    provider::Provider::keep_connected(this, cluster_id, work, lost).await
}

// farnode_clients::provider::ProvidersError

fn provider_providers_error_variants() {
    let _: fn(ProviderName) -> provider::ProvidersError = provider::ProvidersError::Duplicate;
    let _: fn(ProviderName, AddressError) -> provider::ProvidersError =
        provider::ProvidersError::Address;
}

fn provider_providers_error_traits()
where
    provider::ProvidersError: Debug + Display + Send + Sync + std::error::Error,
{
}

// farnode_clients::provider::Session

fn provider_session_fields(this: provider::Session) {
    let _: u64 = this.id;
    let _: Arc<proto::GetInfoResponse> = this.info;
}

fn provider_session_traits()
where
    provider::Session: Clone + Send + Sync,
{
}

const _: fn(&provider::Session) -> proto::pod_provider_client::PodProviderClient<Channel> =
    provider::Session::pods;
const _: fn(&provider::Session) -> proto::object_provider_client::ObjectProviderClient<Channel> =
    provider::Session::objects;
const _: fn(&provider::Session) -> proto::stream_provider_client::StreamProviderClient<Channel> =
    provider::Session::streams;

async fn provider_session_open(
    address: &Address,
    identity: &str,
    cluster_id: &str,
) -> Result<provider::Session, Status> {
    provider::Session::open(address, identity, cluster_id).await
}

async fn provider_session_ping(this: &provider::Session, deadline: Duration) -> Result<(), Status> {
    provider::Session::ping(this, deadline).await
}

async fn provider_session_watch_nodes(
    this: &provider::Session,
) -> Result<provider::Watch<proto::WatchNodesResponse>, Status> {
    provider::Session::watch_nodes(this).await
}

async fn provider_session_watch_objects(
    this: &provider::Session,
) -> Result<provider::Watch<proto::WatchObjectsResponse>, Status> {
    provider::Session::watch_objects(this).await
}

async fn provider_session_watch_pods(
    this: &provider::Session,
) -> Result<provider::Watch<proto::WatchPodsResponse>, Status> {
    provider::Session::watch_pods(this).await
}

// farnode_clients::provider::Watch

fn provider_watch_traits()
where
    provider::Watch<proto::WatchPodsResponse>: Send,
{
}

async fn provider_watch_snapshot<P: provider::Page>(
    this: &mut provider::Watch<P>,
) -> Result<provider::Entries<P::Item>, Status> {
    provider::Watch::snapshot(this).await
}

async fn provider_watch_changes<P: provider::Page>(
    this: &mut provider::Watch<P>,
) -> Result<provider::Entries<P::Item>, Status> {
    provider::Watch::changes(this).await
}

// farnode_clients::standing

const _: fn() -> BTreeMap<String, Standing> = standing::all;
const _: fn(&str, Result<(), &Status>) = standing::note;
const _: fn(&str, usize) = standing::note_held;
