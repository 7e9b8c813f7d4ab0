//! Receives a watch's messages undecoded, and estimates what decoding them would cost.
//!
//! An empty entry of a list is two bytes on the wire and hundreds in memory, so a message that is
//! within gRPC's limit could decode to gigabytes.

use bytes::{Buf, Bytes};
use farnode_proto::MAX_RESPONSE_BYTES;
use futures::{StreamExt, stream::BoxStream};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::{
    Request, Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    codegen::http::uri::PathAndQuery,
    transport::Channel,
};

/// The most entries of lists and maps in one message, at any depth.
const MAX_ENTRIES: usize = 500_000;

/// About what an entry takes in memory, besides its text.
const ENTRY_BYTES: usize = 256;

/// The number of the field that holds the items, in the response of every watch.
const ITEMS_FIELD: u32 = 1;

/// How many levels of an item can hold lists: the item itself, and the messages directly in it.
const LIST_DEPTH: u8 = 2;

pub type Messages = BoxStream<'static, Result<Bytes, Status>>;

/// Calls a streaming method whose request is empty.
pub async fn open(channel: &Channel, method: &'static str) -> Result<Messages, Status> {
    let mut client = Grpc::new(channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES);
    client
        .ready()
        .await
        .map_err(|error| Status::unavailable(error.to_string()))?;
    let path = PathAndQuery::from_static(method);
    let response = client
        .server_streaming(Request::new(()), path, UndecodedCodec)
        .await?;
    Ok(response.into_inner().boxed())
}

/// About how much memory each item of the message will take. It fails if the message has too many
/// entries to be decoded at all.
pub fn item_sizes(message: &[u8]) -> Result<Vec<usize>, Status> {
    let mut sizes = Vec::new();
    let mut total_entries = 0;
    for (number, content) in delimited_fields(message) {
        if number == ITEMS_FIELD {
            let entries = 1 + count_repeats(content, LIST_DEPTH);
            sizes.push(content.len() + entries * ENTRY_BYTES);
            total_entries += entries;
        } else {
            total_entries += 1;
        }
        if total_entries > MAX_ENTRIES {
            return Err(Status::resource_exhausted(format!(
                "a message of the provider has more than {MAX_ENTRIES} entries in its lists"
            )));
        }
    }
    Ok(sizes)
}

/// How many fields repeat an earlier field's number, as the entries of a list do, in `depth` levels
/// of messages. Text that happens to read as a message adds a few.
fn count_repeats(message: &[u8], depth: u8) -> usize {
    // One bit for each field number. Numbers that share a bit only make the count higher.
    let mut seen = 0u64;
    let mut repeats = 0;
    for (number, content) in delimited_fields(message) {
        let bit = 1 << (number % u64::BITS);
        if seen & bit != 0 {
            repeats += 1;
        }
        seen |= bit;
        if depth > 1 {
            repeats += count_repeats(content, depth - 1);
        }
    }
    repeats
}

/// The strings and messages in a message, with their field numbers, as far as it is well formed.
fn delimited_fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let (number, kind) = decode_key(&mut rest).ok()?;
            if kind == WireType::LengthDelimited {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                return Some((number, rest.split_off(..length)?));
            }
            skip_field(kind, number, &mut rest, DecodeContext::default()).ok()?;
        }
        None
    })
}

/// Sends an empty request, and receives each message as its bytes.
struct UndecodedCodec;

impl Codec for UndecodedCodec {
    type Decode = Bytes;
    type Decoder = Self;
    type Encode = ();
    type Encoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for UndecodedCodec {
    type Error = Status;
    type Item = ();

    fn encode(&mut self, (): (), _: &mut EncodeBuf<'_>) -> Result<(), Status> {
        Ok(())
    }
}

impl Decoder for UndecodedCodec {
    type Error = Status;
    type Item = Bytes;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(source.copy_to_bytes(source.remaining())))
    }
}
