//! The released items of `farnode-kubelet-api`. This file never changes; see main.rs.

use std::{
    fmt::{Debug, Display},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use farnode_clients::provider::Provider;
use farnode_kubelet_api::{Args, Error, KubeletApi, Nodes, Trouble, spdy};
use farnode_server::Address;
use futures::Stream;
use kube::Client;
use tokio::io::{AsyncRead, AsyncWrite};

// farnode_kubelet_api::Args

fn args_traits()
where
    Args: Clone + Debug + Send + Sync + clap::Args,
{
}

// farnode_kubelet_api::Error

fn error_variants() {
    let _: Error = Error::NotTcp;
    let _: fn(Address, std::io::Error) -> Error = Error::Listen;
    let _: Error = Error::NoAddress;
    let _: Error = Error::TwoSources;
    let _: fn(String, String) -> Error = Error::Credentials;
}

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error,
{
}

// farnode_kubelet_api::KubeletApi

fn kubelet_api_fields(this: KubeletApi) {
    let _: SocketAddr = this.address;
}

fn kubelet_api_traits()
where
    KubeletApi: Send + Sync,
{
}

const _: fn(&KubeletApi) -> tokio::sync::watch::Receiver<Option<Trouble>> = KubeletApi::trouble;

async fn kubelet_api_bind(args: &Args) -> Result<Option<KubeletApi>, Error> {
    KubeletApi::bind(args).await
}

async fn kubelet_api_run(this: KubeletApi, client: Client, nodes: Arc<dyn Nodes>) {
    KubeletApi::run(this, client, nodes).await
}

// farnode_kubelet_api::Nodes

struct UserNodes;

impl Nodes for UserNodes {
    fn provider_of(&self, _: &str) -> Option<Provider> {
        unimplemented!()
    }

    fn only(&self) -> Option<String> {
        unimplemented!()
    }
}

fn nodes_as_object(_: &dyn Nodes) {}

// farnode_kubelet_api::Trouble

fn trouble_fields(this: Trouble) {
    let _: &'static str = this.reason;
    let _: String = this.message;
}

fn trouble_traits()
where
    Trouble: Clone + Debug + PartialEq + Send + Sync,
{
}

// farnode_kubelet_api::spdy

async fn spdy_serve<F>(
    io: impl AsyncRead + AsyncWrite,
    argument_1: spdy::Patience,
    handler: impl FnOnce(tokio::sync::mpsc::Receiver<spdy::Stream>) -> F,
) -> Result<(), spdy::Error>
where
    F: Future<Output = ()>,
{
    spdy::serve(io, argument_1, handler).await
}

// farnode_kubelet_api::spdy::Error

fn spdy_error_variants() {
    let _: fn(spdy::codec::Error) -> spdy::Error = spdy::Error::Codec;
    let _: fn(std::io::Error) -> spdy::Error = spdy::Error::Io;
    let _: spdy::Error = spdy::Error::TooManyStreams;
    let _: spdy::Error = spdy::Error::StreamId;
    let _: spdy::Error = spdy::Error::Idle;
    let _: spdy::Error = spdy::Error::Stalled;
}

fn spdy_error_traits()
where
    spdy::Error: Debug + Display + Send + Sync + std::error::Error + From<spdy::codec::Error>,
    spdy::Error: From<std::io::Error>,
{
}

// farnode_kubelet_api::spdy::Patience

fn spdy_patience_fields(this: spdy::Patience) {
    let _: Duration = this.idle;
    let _: Duration = this.stall;
}

fn spdy_patience_traits()
where
    spdy::Patience: Clone + Copy + Send + Sync,
{
}

// farnode_kubelet_api::spdy::Reader

fn spdy_reader_traits()
where
    spdy::Reader: Send + Sync,
{
}

async fn spdy_reader_read(this: &mut spdy::Reader) -> Option<Bytes> {
    spdy::Reader::read(this).await
}

fn spdy_reader_into_stream(this: spdy::Reader) -> impl Stream<Item = Bytes> {
    spdy::Reader::into_stream(this)
}

// farnode_kubelet_api::spdy::Stream

fn spdy_stream_fields(this: spdy::Stream) {
    let _: u32 = this.id;
    let _: spdy::Reader = this.reader;
    let _: spdy::Writer = this.writer;
}

fn spdy_stream_traits()
where
    spdy::Stream: Send + Sync,
{
}

fn spdy_stream_header<'this>(this: &'this spdy::Stream, name: &str) -> Option<&'this str> {
    spdy::Stream::header(this, name)
}

// farnode_kubelet_api::spdy::Writer

fn spdy_writer_traits()
where
    spdy::Writer: Send + Sync,
{
}

async fn spdy_writer_write(this: &spdy::Writer, data: impl Into<Bytes>) {
    spdy::Writer::write(this, data).await
}

async fn spdy_writer_close(this: &spdy::Writer) {
    spdy::Writer::close(this).await
}

async fn spdy_writer_reset(this: &spdy::Writer) {
    spdy::Writer::reset(this).await
}

// farnode_kubelet_api::spdy::codec

const _: usize = spdy::codec::MAX_FRAME_BYTES;
const _: usize = spdy::codec::MAX_HEADER_BYTES;

fn spdy_codec_headers_alias(alias: spdy::codec::Headers) -> Vec<(String, String)> {
    alias
}

// farnode_kubelet_api::spdy::codec::Decoder

fn spdy_codec_decoder_traits()
where
    spdy::codec::Decoder: Default + Send + Sync,
{
}

const _: fn(
    &mut spdy::codec::Decoder,
    &mut BytesMut,
) -> Result<Option<spdy::codec::Frame>, spdy::codec::Error> = spdy::codec::Decoder::decode;

// farnode_kubelet_api::spdy::codec::Encoder

fn spdy_codec_encoder_traits()
where
    spdy::codec::Encoder: Default + Send + Sync,
{
}

const _: fn(&mut spdy::codec::Encoder, &spdy::codec::Frame, &mut Vec<u8>) =
    spdy::codec::Encoder::encode;
const _: fn(&mut spdy::codec::Encoder, &[u8]) -> Vec<u8> = spdy::codec::Encoder::compress;

// farnode_kubelet_api::spdy::codec::Error

fn spdy_codec_error_variants() {
    let _: spdy::codec::Error = spdy::codec::Error::FrameTooLarge;
    let _: spdy::codec::Error = spdy::codec::Error::HeadersTooLarge;
    let _: spdy::codec::Error = spdy::codec::Error::Version;
    let _: spdy::codec::Error = spdy::codec::Error::Malformed;
}

fn spdy_codec_error_traits()
where
    spdy::codec::Error: Debug + Display + PartialEq + Send + Sync + std::error::Error,
    spdy::Error: From<spdy::codec::Error>,
{
}

// farnode_kubelet_api::spdy::codec::Frame

fn spdy_codec_frame_variants() {
    let _ = |stream: u32, headers: spdy::codec::Headers, fin: bool| spdy::codec::Frame::Open {
        stream,
        headers,
        fin,
    };
    let _ = |stream: u32| spdy::codec::Frame::Reply { stream };
    let _ = |stream: u32, data: Bytes, fin: bool| spdy::codec::Frame::Data { stream, data, fin };
    let _ = |stream: u32, status: u32| spdy::codec::Frame::Reset { stream, status };
    let _: fn(u32) -> spdy::codec::Frame = spdy::codec::Frame::Ping;
    let _: spdy::codec::Frame = spdy::codec::Frame::GoAway;
}

fn spdy_codec_frame_traits()
where
    spdy::codec::Frame: Clone + Debug + PartialEq + Send + Sync,
{
}
