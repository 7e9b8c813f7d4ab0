//! The released items of `farnode-server`. This file never changes; see main.rs.

use std::{
    convert::Infallible,
    fmt::{Debug, Display},
    ops::RangeBounds,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use farnode_server::{
    Address, AddressError, Backoff, Connection, Error, Health, Io, LogArgs, Server, ServerArgs,
    feed, flags, metrics, text, tls, trace,
};
use futures::future::BoxFuture;
use jiff::Timestamp;
use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};
use rustls::{RootCertStore, crypto::CryptoProvider, sign::CertifiedKey};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;
use tonic::{Status, body::Body, server::NamedService};
use tower::Service;
use tracing::Span;

// farnode_server

const _: &str = farnode_server::VERSION;

fn connection_alias(alias: Connection) -> Either<TcpStream, UnixStream> {
    alias
}

async fn apart(work: impl Future<Output = ()> + Send + 'static) {
    farnode_server::apart(work).await
}

const _: fn() -> Arc<CryptoProvider> = farnode_server::crypto_provider;

async fn flush_spans() {
    farnode_server::flush_spans().await
}

const _: fn() = farnode_server::raise_file_limit;
const _: fn() -> std::io::Result<BoxFuture<'static, ()>> = farnode_server::shutdown_signal;

// farnode_server::Address

fn address_variants() {
    let _ = |host: String, port: u16| Address::Tcp { host, port };
    let _: fn(PathBuf) -> Address = Address::Unix;
}

fn address_traits()
where
    Address: Clone + Debug + Display + Eq + PartialEq + Send + Sync + FromStr<Err = AddressError>,
{
}

const _: fn(u16) -> Address = Address::loopback;
const _: fn(&Address, bool) -> Result<(), AddressError> = Address::check_private;
const _: fn(&Address) -> String = Address::grpcurl_target;

fn address_unix(path: impl Into<PathBuf>) -> Result<Address, AddressError> {
    Address::unix(path)
}

async fn address_connect(this: &Address) -> std::io::Result<Connection> {
    Address::connect(this).await
}

// farnode_server::AddressError

fn address_error_variants() {
    let _: AddressError = AddressError::Syntax;
    let _: AddressError = AddressError::Scheme;
    let _: AddressError = AddressError::Port;
    let _: AddressError = AddressError::PathTooLong;
    let _: fn(Address) -> AddressError = AddressError::Exposed;
}

fn address_error_traits()
where
    AddressError: Debug + Display + PartialEq + Send + Sync + std::error::Error,
    Error: From<AddressError>,
{
}

// farnode_server::Backoff

fn backoff_fields(this: Backoff) {
    let _: Duration = this.first;
    let _: Duration = this.longest;
}

fn backoff_traits()
where
    Backoff: Clone + Copy + Debug + Send + Sync,
{
}

const _: fn(Backoff, u32) -> Duration = Backoff::after;
const _: fn(Backoff, u32) -> Duration = Backoff::jittered;

const fn backoff_from_millis(first: u64, longest: u64) -> Backoff {
    Backoff::from_millis(first, longest)
}

// farnode_server::Error

fn error_variants() {
    let _: fn(AddressError) -> Error = Error::Address;
    let _: fn(tls::Error) -> Error = Error::Tls;
    let _: fn(String) -> Error = Error::Traces;
    let _: fn(Address, std::io::Error) -> Error = Error::Listen;
    let _: fn(tonic::transport::Error) -> Error = Error::Grpc;
    let _: fn(tonic_reflection::server::Error) -> Error = Error::Reflection;
    let _: fn(std::io::Error) -> Error = Error::Io;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error + From<AddressError>,
    Error: From<std::io::Error> + From<tls::Error> + From<tonic::transport::Error>,
    Error: From<tonic_reflection::server::Error>,
{
}

// farnode_server::Health

fn health_traits()
where
    Health: Clone + Default + Send + Sync,
{
}

const _: fn(&Health, bool) = Health::set;

// farnode_server::Io

fn io_for_any_stream<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static>(
    stream: T,
) -> Box<dyn Io> {
    Box::new(stream)
}

// farnode_server::LogArgs

fn log_args_traits()
where
    LogArgs: Clone + Debug + Send + Sync + clap::Args,
{
}

const _: fn(&LogArgs, &str) -> Result<(), String> = LogArgs::init;

// farnode_server::Server

fn server_traits()
where
    Server: Send + Sync,
{
}

const _: fn(&Server) -> Health = Server::health;

async fn server_start(
    args: &ServerArgs,
    service: &str,
    default: Address,
    callers: &[&str],
) -> Result<Server, Error> {
    Server::start(args, service, default, callers).await
}

async fn server_bind(address: &Address) -> Result<Server, Error> {
    Server::bind(address).await
}

fn server_with<S>(this: Server, service: S) -> Server
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>
        + NamedService
        + Clone
        + Send
        + Sync
        + 'static,
    S::Future: Send + 'static,
{
    Server::with(this, service)
}

async fn server_run(this: Server, work: impl Future<Output = ()>) -> Result<(), Error> {
    Server::run(this, work).await
}

async fn server_serve(this: Server) -> Result<(), Error> {
    Server::serve(this).await
}

// farnode_server::ServerArgs

fn server_args_fields(this: ServerArgs) {
    let _: Option<Address> = this.listen;
    let _: Option<Address> = this.metrics_listen;
    let _: bool = this.insecure;
    let _: Vec<String> = this.allow_peer;
    let _: LogArgs = this.log;
    let _: tls::TlsArgs = this.tls;
}

fn server_args_traits()
where
    ServerArgs: Clone + Debug + Send + Sync + clap::Args,
{
}

const _: fn(&ServerArgs) -> bool = ServerArgs::may_leave_machine;

// farnode_server::feed::Batch

fn feed_batch_variants<T>() {
    let _ = |first: bool, items: Vec<Arc<T>>, complete: bool| feed::Batch::Snapshot {
        first,
        items,
        complete,
    };
    let _: fn(Vec<(feed::Change, Arc<T>)>) -> feed::Batch<T> = feed::Batch::Changes;
}

fn feed_batch_traits()
where
    feed::Batch<FeedItem>: Debug + PartialEq + Send + Sync,
{
}

// farnode_server::feed::Change

fn feed_change_variants() {
    let _: feed::Change = feed::Change::Applied;
    let _: feed::Change = feed::Change::Removed;
    let _: feed::Change = feed::Change::Left;
}

fn feed_change_traits()
where
    feed::Change: Clone + Copy + Debug + Eq + PartialEq + Send + Sync,
{
}

// farnode_server::feed::Feed

fn feed_feed_traits()
where
    feed::Feed<FeedItem>: Clone + Default + Send + Sync,
{
}

fn feed_feed_with_queue_limit<T: feed::Item>(queue_limit: usize) -> feed::Feed<T> {
    feed::Feed::with_queue_limit(queue_limit)
}

fn feed_feed_put<T: feed::Item>(this: &feed::Feed<T>, item: T) {
    feed::Feed::put(this, item)
}

fn feed_feed_remove<T: feed::Item>(this: &feed::Feed<T>, key: &T::Key) {
    feed::Feed::remove(this, key)
}

fn feed_feed_count<T: feed::Item>(this: &feed::Feed<T>) -> usize {
    feed::Feed::count(this)
}

fn feed_feed_get<T: feed::Item>(this: &feed::Feed<T>, key: &T::Key) -> Option<Arc<T>> {
    feed::Feed::get(this, key)
}

fn feed_feed_first_in<T: feed::Item>(
    this: &feed::Feed<T>,
    range: impl RangeBounds<T::Key>,
) -> Option<Arc<T>> {
    feed::Feed::first_in(this, range)
}

fn feed_feed_select<T: feed::Item>(
    this: &feed::Feed<T>,
    filter: impl Fn(&T) -> bool,
) -> Vec<Arc<T>> {
    feed::Feed::select(this, filter)
}

fn feed_feed_subscribe<T: feed::Item>(
    this: &feed::Feed<T>,
    filter: impl Fn(&T) -> bool + Send + Sync + 'static,
) -> feed::Subscription<T> {
    feed::Feed::subscribe(this, filter)
}

// farnode_server::feed::Item

#[derive(Clone, Debug, PartialEq)]
struct FeedItem;

impl feed::Item for FeedItem {
    type Key = String;

    fn key(&self) -> String {
        unimplemented!()
    }

    fn size(&self) -> usize {
        unimplemented!()
    }
}

// farnode_server::feed::Subscription

fn feed_subscription_traits()
where
    feed::Subscription<FeedItem>: Send + Sync,
{
}

async fn feed_subscription_next<T: feed::Item>(this: &mut feed::Subscription<T>) -> feed::Batch<T> {
    feed::Subscription::next(this).await
}

fn feed_subscription_has_changes<T: feed::Item>(this: &feed::Subscription<T>) -> bool {
    feed::Subscription::has_changes(this)
}

fn feed_subscription_try_next<T: feed::Item>(
    this: &mut feed::Subscription<T>,
) -> Option<feed::Batch<T>> {
    feed::Subscription::try_next(this)
}

// farnode_server::flags

const _: Duration = flags::LONGEST;
const _: fn(&str) -> Result<Duration, String> = flags::duration;
const _: fn(&str, Timestamp) -> Result<Timestamp, String> = flags::moment;
const _: fn(&str) -> Result<Duration, String> = flags::period;
const _: fn(Duration) -> String = flags::show;
const _: fn(Duration) -> String = flags::show_exactly;

// farnode_server::flags::ServerArgs

fn flags_server_args_fields(this: flags::ServerArgs) {
    let _: Option<Address> = this.listen;
    let _: Option<Address> = this.metrics_listen;
    let _: bool = this.insecure;
    let _: Vec<String> = this.allow_peer;
    let _: LogArgs = this.log;
    let _: tls::TlsArgs = this.tls;
}

fn flags_server_args_traits()
where
    ServerArgs: Clone + Debug + Send + Sync + clap::Args,
{
}

const _: fn(&ServerArgs) -> bool = flags::ServerArgs::may_leave_machine;

// farnode_server::metrics

use farnode_server::metrics::{Counter as _, Gauge as _};

fn metrics_gauges_alias(alias: metrics::Gauges) -> metrics::Labelled<Gauge> {
    alias
}

fn metrics_timings_alias(alias: metrics::Timings) -> metrics::Labelled<Histogram> {
    alias
}

const _: fn(&str, &str) -> Counter = metrics::counter;
const _: fn(&str, &str) -> Gauge = metrics::gauge;
const _: fn(&str, &str) -> metrics::Gauges = metrics::gauges;
const _: fn(&str, &str) -> metrics::Timings = metrics::timings;

// farnode_server::metrics::Labelled

fn metrics_labelled_traits()
where
    metrics::Labelled<String>: Send + Sync,
{
}

const _: fn(&metrics::Labelled<Histogram>, &[(&'static str, &str)], Duration) =
    metrics::Labelled::observe;

fn metrics_labelled_with<M: Clone>(
    this: &metrics::Labelled<M>,
    labels: &[(&'static str, &str)],
) -> M {
    metrics::Labelled::with(this, labels)
}

// farnode_server::text

const _: usize = text::MAX_MESSAGE_BYTES;
const _: fn(&dyn std::error::Error) -> String = text::causes;
const _: fn(&str, usize) -> &str = text::clip;
const _: fn(&str) -> String = text::one_line;

fn text_say(line: impl Display) {
    text::say(line)
}

const _: fn(&Status) -> String = text::status;

// farnode_server::tls

const _: &str = tls::ADMIN;
const _: &str = tls::CACHE;
const _: &str = tls::NODE_CONTROLLER;
const _: &[&str] = tls::PROVIDER_CALLERS;
const _: &str = tls::SYNC;
const _: &str = tls::TAINT;
const _: fn() -> Option<&'static tls::Credentials> = tls::installed;
const _: fn(&[u8], &[u8]) -> Result<Arc<CertifiedKey>, &'static str> = tls::pair;
const _: fn(&str) -> String = tls::provider_identity;
const _: fn(&Path) -> std::io::Result<Vec<u8>> = tls::read_pem;
const _: fn(&[u8]) -> Arc<RootCertStore> = tls::roots;

// farnode_server::tls::Credentials

fn tls_credentials_traits()
where
    tls::Credentials: Send + Sync,
{
}

async fn tls_credentials_accept(
    this: &tls::Credentials,
    socket: TcpStream,
    allowed: &[String],
) -> std::io::Result<(tokio_rustls::server::TlsStream<TcpStream>, bool)> {
    tls::Credentials::accept(this, socket, allowed).await
}

async fn tls_credentials_connect(
    this: &tls::Credentials,
    socket: TcpStream,
    host: &str,
    identity: &str,
) -> std::io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
    tls::Credentials::connect(this, socket, host, identity).await
}

// farnode_server::tls::Error

fn tls_error_traits()
where
    tls::Error: Debug + Display + Send + Sync + std::error::Error,
    Error: From<tls::Error>,
{
}

// farnode_server::tls::TlsArgs

fn tls_tls_args_fields(this: tls::TlsArgs) {
    let _: Option<PathBuf> = this.tls_cert_file;
    let _: Option<PathBuf> = this.tls_key_file;
    let _: Option<PathBuf> = this.tls_ca_file;
}

fn tls_tls_args_traits()
where
    tls::TlsArgs: Clone + Debug + Default + Send + Sync + clap::Args,
{
}

const _: fn(&tls::TlsArgs) -> bool = tls::TlsArgs::is_on;
const _: fn(&tls::TlsArgs) -> Result<(), tls::Error> = tls::TlsArgs::install;

// farnode_server::trace

const _: &str = trace::HEADER;
const _: &str = trace::TARGET;
const _: fn(&Span) -> String = trace::header;
const _: fn(&str) -> String = trace::id_of_pod;
const _: fn(Span, &str, &str) -> Span = trace::in_pod;
const _: fn(&Span, &str, bool) = trace::note_outcome;

fn trace_outgoing(name: impl Display) -> Span {
    trace::outgoing(name)
}
