//! The released items of `farnode-kube`. This file never changes; see main.rs.

use std::{
    borrow::Borrow,
    collections::BTreeMap,
    fmt::{Debug, Display},
    hash::Hash,
    ops::{Add, Deref},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use farnode_kube::{
    ApiError, Bucket, KubeArgs, Term, client, election, events, keys, names, patch, placement,
    pods, quantity, queue, raw, references, report, resources, selector, taints, watch,
};
use farnode_proto::object::Kind;
use farnode_server::Backoff;
use http::Uri;
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Container, Node, NodeSelectorTerm, ObjectReference, PodSpec, PodStatus, Taint},
    },
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{ObjectMeta, OwnerReference, Time},
    },
};
use kube::{Client, Resource, api::Patch, core::Selector};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

// farnode_kube

const _: fn(Timestamp) -> Time = farnode_kube::api_time;

async fn cluster_id(client: &Client) -> String {
    farnode_kube::cluster_id(client).await
}

fn digest(bytes: impl AsRef<[u8]>) -> String {
    farnode_kube::digest(bytes)
}

const _: fn(&Node) -> bool = farnode_kube::is_node_ready;
const _: fn(&str, &str) -> bool = farnode_kube::is_older;

fn non_empty<T: Default + PartialEq>(value: T) -> Option<T> {
    farnode_kube::non_empty(value)
}

const _: fn(&Node) -> &str = farnode_kube::version;

// farnode_kube::ApiError

fn api_error_fields(this: ApiError) {
    let _: Option<u16> = this.code;
    let _: String = this.message;
}

fn api_error_traits()
where
    ApiError: Clone + Debug + Display + Eq + PartialEq + Send + Sync + std::error::Error,
    ApiError: From<kube::Error> + From<kube::core::request::Error> + From<serde_json::Error>,
{
}

const _: fn(&ApiError, u16) -> bool = ApiError::is;
const _: fn(&dyn std::error::Error) -> ApiError = ApiError::other;

// farnode_kube::Bucket

fn bucket_traits()
where
    Bucket: Send + Sync,
{
}

const _: fn(Duration, u32) -> Bucket = Bucket::new;
const _: fn(u32, u32) -> Bucket = Bucket::per_second;
const _: fn(&Bucket) -> Duration = Bucket::reserve;
const _: fn(&Bucket) -> bool = Bucket::try_take;

// farnode_kube::KubeArgs

fn kube_args_fields(this: KubeArgs) {
    let _: Option<PathBuf> = this.kubeconfig;
    let _: u32 = this.kube_qps;
    let _: u32 = this.kube_burst;
}

fn kube_args_traits()
where
    KubeArgs: Clone + Debug + Send + Sync + clap::Args,
{
}

const _: fn(&KubeArgs, &client::Cluster) -> Result<Client, client::ConfigError> = KubeArgs::client;

async fn kube_args_cluster(this: &KubeArgs) -> Result<client::Cluster, client::ConfigError> {
    KubeArgs::cluster(this).await
}

// farnode_kube::Term

fn term_traits()
where
    Term: Clone + Default + Send + Sync,
{
}

async fn term_token(this: &Term) -> u64 {
    Term::token(this).await
}

// farnode_kube::client::ApiError

fn client_api_error_fields(this: client::ApiError) {
    let _: Option<u16> = this.code;
    let _: String = this.message;
}

fn client_api_error_traits()
where
    ApiError: Clone + Debug + Display + Eq + PartialEq + Send + Sync + std::error::Error,
    ApiError: From<kube::Error> + From<kube::core::request::Error> + From<serde_json::Error>,
{
}

const _: fn(&ApiError, u16) -> bool = client::ApiError::is;
const _: fn(&dyn std::error::Error) -> ApiError = client::ApiError::other;

// farnode_kube::client::Cluster

fn client_cluster_traits()
where
    client::Cluster: Clone + Send + Sync,
{
}

const _: fn(&client::Cluster) -> client::Cluster = client::Cluster::without_retries;
const _: fn(&client::Cluster, &Term) -> client::Cluster = client::Cluster::during;
const _: fn(&client::Cluster) -> &str = client::Cluster::namespace;
const _: fn(&client::Cluster) -> &Uri = client::Cluster::url;
const _: fn(&client::Cluster, Bucket) -> Result<Client, client::ConfigError> =
    client::Cluster::client;
const _: fn(&client::Cluster, Bucket) -> Result<Client, client::ConfigError> =
    client::Cluster::patient_client;
const _: fn(&client::Cluster, Uri) -> client::Cluster = client::Cluster::at;

async fn client_cluster_from_file(path: &Path) -> Result<client::Cluster, client::ConfigError> {
    client::Cluster::from_file(path).await
}

// farnode_kube::client::ConfigError

fn client_config_error_traits()
where
    client::ConfigError: Debug + Display + Send + Sync + std::error::Error,
{
}

// farnode_kube::client::KubeArgs

fn client_kube_args_fields(this: client::KubeArgs) {
    let _: Option<PathBuf> = this.kubeconfig;
    let _: u32 = this.kube_qps;
    let _: u32 = this.kube_burst;
}

fn client_kube_args_traits()
where
    KubeArgs: Clone + Debug + Send + Sync + clap::Args,
{
}

const _: fn(&KubeArgs, &client::Cluster) -> Result<Client, client::ConfigError> =
    client::KubeArgs::client;

async fn client_kube_args_cluster(this: &KubeArgs) -> Result<client::Cluster, client::ConfigError> {
    client::KubeArgs::cluster(this).await
}

// farnode_kube::election

const _: fn(&Lease) -> Duration = election::duration;
const _: fn(&Lease) -> Option<&str> = election::holder;
const _: fn() -> std::io::Result<()> = election::restart_if_deposed;

// farnode_kube::election::Election

fn election_election_fields(this: election::Election) {
    let _: Term = this.term;
}

fn election_election_traits()
where
    election::Election: Send + Sync,
{
}

const _: fn(
    &election::ElectionArgs,
    &client::Cluster,
    &'static str,
) -> Result<election::Election, client::ConfigError> = election::Election::new;

async fn election_election_lead(
    this: &election::Election,
    standing_by: impl FnOnce(),
    providers: impl Fn() -> BTreeMap<String, report::Standing>,
    work: impl Future<Output = ()>,
) {
    election::Election::lead(this, standing_by, providers, work).await
}

async fn election_election_resign(this: &election::Election) {
    election::Election::resign(this).await
}

// farnode_kube::election::ElectionArgs

fn election_election_args_traits()
where
    election::ElectionArgs: Clone + Debug + Send + Sync + clap::Args,
{
}

// farnode_kube::events

fn events_about<K: Resource<DynamicType = ()>>(object: &K) -> ObjectReference {
    events::about(object)
}

// farnode_kube::events::Recorder

fn events_recorder_traits()
where
    events::Recorder: Clone + Send + Sync,
{
}

const _: fn(&events::Recorder, ObjectReference, &str, &str) = events::Recorder::routine;
const _: fn(&events::Recorder, ObjectReference, &str, &str) = events::Recorder::normal;
const _: fn(&events::Recorder, ObjectReference, &str, &str) = events::Recorder::warning;

fn events_recorder_new(
    client: Client,
    component: &'static str,
) -> (events::Recorder, impl Future<Output = ()>) {
    events::Recorder::new(client, component)
}

// farnode_kube::keys

const _: &str = keys::ALLOW_DAEMONSET;
const _: &str = keys::CAPABILITIES;
const _: &str = keys::CERTIFICATE;
const _: &str = keys::CLAIM_FINALIZER;
const _: &str = keys::CLAIM_STATE;
const _: &str = keys::CLUSTER_NODE;
const _: &str = keys::DISPATCHED;
const _: &str = keys::DOMAIN;
const _: &str = keys::DRAIN;
const _: &str = keys::DRAIN_DEADLINE;
const _: &str = keys::DRAIN_OPTIONS;
const _: &str = keys::DRAIN_STATE;
const _: &str = keys::DRAIN_STATUS;
const _: &str = keys::DRAIN_TIMEOUT;
const _: &str = keys::EVICT_LAST;
const _: &str = keys::EXCLUDED;
const _: &str = keys::HOST_IPS;
const _: &str = keys::LEADER;
const _: &str = keys::MANAGED;
const _: &str = keys::MIRROR;
const _: &str = keys::MISSING_SINCE;
const _: &str = keys::ORIGIN_CLUSTER;
const _: &str = keys::PINNED;
const _: &str = keys::PROVIDER;
const _: &str = keys::PROVISIONER;
const _: &str = keys::SERVICE;
const _: &str = keys::UNINSTALL;
const _: &str = keys::WITHDRAWN_AT;

// farnode_kube::names

const _: &str = names::LABEL_SYNTAX;
const _: fn(&str) -> bool = names::is_dns_subdomain;
const _: fn(&str) -> bool = names::is_label_key;
const _: fn(&str) -> bool = names::is_label_value;
const _: fn(&str, &str) -> bool = names::is_under;
const _: fn(&str) -> Result<String, &'static str> = names::node_name;

// farnode_kube::names::NodeName

fn names_node_name_traits()
where
    names::NodeName: Clone + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send,
    names::NodeName: Sync + Borrow<str> + Deref<Target = str> + From<&'static str>,
{
}

// farnode_kube::names::PodUid

fn names_pod_uid_traits()
where
    names::PodUid: Clone + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send + Sync,
    names::PodUid: Borrow<str> + Deref<Target = str> + From<&'static str>,
{
}

// farnode_kube::names::ProviderName

fn names_provider_name_traits()
where
    names::ProviderName: Clone + Debug + Display + Eq + Hash + Ord + PartialEq + PartialOrd + Send,
    names::ProviderName: Sync + Borrow<str> + Deref<Target = str> + From<&'static str>,
{
}

// farnode_kube::patch

fn patch_between<T: Serialize>(
    read_as: &ObjectMeta,
    before: &T,
    after: &T,
) -> Option<Patch<Value>> {
    patch::between(read_as, before, after)
}

fn patch_replace_part<T: Serialize>(
    json: &str,
    part: &str,
    before: &T,
    after: &T,
) -> serde_json::Result<Option<Vec<u8>>> {
    patch::replace_part(json, part, before, after)
}

// farnode_kube::placement

const _: fn(&NodeSelectorTerm) -> bool = placement::is_empty;
const _: fn(&PodSpec, &str, &BTreeMap<String, String>) -> bool = placement::selects;
const _: fn(&PodSpec, &Taint) -> bool = placement::tolerates;

// farnode_kube::pods

const _: fn(&ObjectMeta) -> Option<&OwnerReference> = pods::controller;
const _: fn(&ObjectMeta, &str) -> bool = pods::is_marked;
const _: fn(&ObjectMeta) -> bool = pods::is_of_daemon_set;
const _: fn(&ObjectMeta, &str, &str) -> bool = pods::is_set_to;
const _: fn(&Container) -> bool = pods::is_sidecar;
const _: fn(Option<&PodStatus>) -> bool = pods::is_terminal;
const _: fn(&ObjectMeta) -> bool = pods::is_unwelcome_daemon;
const _: fn(&ObjectMeta) -> Option<&'static str> = pods::stays_on_drain;

// farnode_kube::quantity::Amount

fn quantity_amount_traits()
where
    quantity::Amount: Clone + Copy + Debug + Default + Display + Eq + Ord + PartialEq + PartialOrd,
    quantity::Amount: Send + Sync + Add<Output = quantity::Amount>,
    quantity::Amount: FromStr<Err = quantity::QuantityError>,
{
}

const _: quantity::Amount = quantity::Amount::ONE;
const _: fn(&str) -> Result<String, quantity::QuantityError> = quantity::Amount::check;
const _: fn(quantity::Amount) -> u128 = quantity::Amount::millis;
const _: fn(quantity::Amount, quantity::Amount) -> quantity::Amount =
    quantity::Amount::saturating_sub;
const _: fn(quantity::Amount, quantity::Amount) -> u128 = quantity::Amount::in_units_of;

// farnode_kube::quantity::QuantityError

fn quantity_quantity_error_traits()
where
    quantity::QuantityError: Debug + Display + PartialEq + Send + Sync + std::error::Error,
{
}

// farnode_kube::queue

const _: Backoff = queue::RETRY;

// farnode_kube::queue::Next

fn queue_next_variants() {
    let _: queue::Next = queue::Next::Rest;
    let _: fn(Duration) -> queue::Next = queue::Next::After;
    let _: queue::Next = queue::Next::Retry;
}

fn queue_next_traits()
where
    queue::Next: Clone + Copy + Debug + Eq + PartialEq + Send + Sync,
{
}

// farnode_kube::queue::Queue

fn queue_queue_traits()
where
    queue::Queue<String>: Default + Send + Sync,
{
}

fn queue_queue_add<K: Clone + Ord + Hash + Send + 'static>(this: &queue::Queue<K>, key: K) {
    queue::Queue::add(this, key)
}

fn queue_queue_nudge<K: Clone + Ord + Hash + Send + 'static>(this: &queue::Queue<K>, key: K) {
    queue::Queue::nudge(this, key)
}

fn queue_queue_look<K: Clone + Ord + Hash + Send + 'static>(this: &queue::Queue<K>, key: &K) {
    queue::Queue::look(this, key)
}

fn queue_queue_retry_turn<K: Clone + Ord + Hash + Send + 'static>(
    this: &queue::Queue<K>,
) -> Duration {
    queue::Queue::retry_turn(this)
}

async fn queue_queue_room<K: Clone + Ord + Hash + Send + 'static>(
    this: &queue::Queue<K>,
    most: usize,
) {
    queue::Queue::room(this, most).await
}

async fn queue_queue_run<K: Clone + Ord + Hash + Send + 'static, F>(
    this: &queue::Queue<K>,
    name: &str,
    workers: usize,
    work: impl Fn(K) -> F,
) where
    F: Future<Output = queue::Next> + Send + 'static,
{
    queue::Queue::run(this, name, workers, work).await
}

// farnode_kube::raw::RawObject

fn raw_raw_object_fields(this: raw::RawObject) {
    let _: String = this.namespace;
    let _: String = this.name;
    let _: String = this.uid;
    let _: String = this.resource_version;
    let _: BTreeMap<String, String> = this.labels;
    let _: String = this.node_name;
    let _: String = this.json;
}

fn raw_raw_object_traits()
where
    raw::RawObject: Clone + Default + Eq + PartialEq + Send + Sync,
{
}

const _: fn(&str, &str, &str) -> serde_json::Result<raw::RawObject> = raw::RawObject::parse;

// farnode_kube::references

fn references_containers(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    references::containers(spec)
}

fn references_each(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    references::each(list)
}

const _: fn(&str, &mut Value) -> Vec<String> = references::name_ephemeral_claims;

fn references_visit(spec: &mut Value, on: impl FnMut(references::Reference<'_>)) {
    references::visit(spec, on)
}

// farnode_kube::references::Reference

fn references_reference_fields<'a>(this: references::Reference<'a>) {
    let _: Kind = this.kind;
    let _: &'a mut String = this.name;
    let _: bool = this.optional;
}

fn references_reference_traits()
where
    references::Reference<'static>: Send + Sync,
{
}

// farnode_kube::report::Report

fn report_report_fields(this: report::Report) {
    let _: u32 = this.version;
    let _: u64 = this.fencing_token;
    let _: BTreeMap<String, report::Standing> = this.providers;
}

fn report_report_traits()
where
    report::Report: Debug + Default + DeserializeOwned + PartialEq + Send + Serialize + Sync,
{
}

const _: u32 = report::Report::VERSION;
const _: fn(&Lease) -> report::Report = report::Report::on;

// farnode_kube::report::Standing

fn report_standing_fields(this: report::Standing) {
    let _: bool = this.up;
    let _: String = this.last_error;
    let _: Option<Timestamp> = this.last_error_at;
    let _: usize = this.holds;
}

fn report_standing_traits()
where
    report::Standing: Clone + Debug + Default + DeserializeOwned + PartialEq + Send + Serialize,
    report::Standing: Sync,
{
}

// farnode_kube::resources

fn resources_amounts_alias(alias: resources::Amounts) -> BTreeMap<String, quantity::Amount> {
    alias
}

const _: fn(resources::Amounts, &resources::Amounts) -> resources::Amounts = resources::add;
const _: fn(Option<&BTreeMap<String, Quantity>>) -> resources::Amounts = resources::amounts;
const _: fn(&PodSpec) -> resources::Amounts = resources::requests;

// farnode_kube::selector

const _: fn(&str) -> Result<Selector, selector::SelectorError> = selector::parse;

// farnode_kube::selector::SelectorError

fn selector_selector_error_traits()
where
    selector::SelectorError: Debug + Display + Send + Sync + std::error::Error,
{
}

// farnode_kube::taints

fn taints_edit(node: &mut Node, change: impl FnOnce(&mut Vec<Taint>)) {
    taints::edit(node, change)
}

const _: fn(&str) -> Result<&'static str, taints::TaintError> = taints::effect;
const _: fn(&Taint) -> String = taints::identity;
const _: fn(&str) -> Result<&str, taints::TaintError> = taints::key;
const _: fn(&str, &str, &str) -> Result<Taint, taints::TaintError> = taints::new;
const _: fn(&str) -> Result<Taint, taints::TaintError> = taints::parse;
const _: fn(&mut Vec<Taint>, &Taint, Timestamp) = taints::set;

// farnode_kube::taints::TaintError

fn taints_taint_error_variants() {
    let _: taints::TaintError = taints::TaintError::Syntax;
    let _: fn(String) -> taints::TaintError = taints::TaintError::Key;
    let _: fn(String) -> taints::TaintError = taints::TaintError::Value;
    let _: fn(String) -> taints::TaintError = taints::TaintError::Effect;
}

fn taints_taint_error_traits()
where
    taints::TaintError: Debug + Display + PartialEq + Send + Sync + std::error::Error,
{
}

// farnode_kube::watch

async fn watch_follow<K: DeserializeOwned>(
    client: &Client,
    target: &watch::Target,
    on: impl FnMut(watch::Event<K>),
) {
    watch::follow(client, target, on).await
}

async fn watch_follow_json(
    client: &Client,
    target: &watch::Target,
    on: impl FnMut(watch::Event<&str>),
) {
    watch::follow_json(client, target, on).await
}

// farnode_kube::watch::Event

fn watch_event_variants<T>() {
    let _: watch::Event<T> = watch::Event::Listing;
    let _: fn(T) -> watch::Event<T> = watch::Event::Applied;
    let _: watch::Event<T> = watch::Event::Listed;
    let _: fn(T) -> watch::Event<T> = watch::Event::Deleted;
    let _: watch::Event<T> = watch::Event::Watching;
    let _: fn(ApiError) -> watch::Event<T> = watch::Event::Failed;
}

fn watch_event_traits()
where
    watch::Event<String>: Debug + Send + Sync,
{
}

// farnode_kube::watch::Outage

fn watch_outage_traits()
where
    watch::Outage: Default + Send + Sync,
{
}

fn watch_outage_note<T>(this: &mut watch::Outage, target: &watch::Target, event: &watch::Event<T>) {
    watch::Outage::note(this, target, event)
}

// farnode_kube::watch::Target

fn watch_target_fields(this: watch::Target) {
    let _: String = this.path;
    let _: Option<String> = this.labels;
    let _: Option<String> = this.fields;
}

fn watch_target_traits()
where
    watch::Target: Clone + Debug + Default + Send + Sync,
{
}
