//! A watch's messages before they are decoded. An empty entry of a list is two bytes on the wire and hundreds in
//! memory, so a message that is within gRPC's limit could decode to gigabytes.

use bytes::{Buf, Bytes};
use farnode_proto::MAX_RESPONSE_BYTES;
use futures::{StreamExt, stream::BoxStream};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::{
    Request, Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::Channel,
};

/// The most entries of lists and maps in one message, at any depth.
const MAX_ENTRIES: usize = 500_000;

/// About what an entry takes in memory, besides its text.
const ENTRY_BYTES: usize = 256;

/// The field that holds the items, in the response of every watch.
const ITEMS: u32 = 1;

pub type Messages = BoxStream<'static, Result<Bytes, Status>>;

/// Calls a method whose request is empty.
pub async fn open(channel: &Channel, method: &'static str) -> Result<Messages, Status> {
    let mut client = Grpc::new(channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES);
    client
        .ready()
        .await
        .map_err(|error| Status::unavailable(error.to_string()))?;
    let path = tonic::codegen::http::uri::PathAndQuery::from_static(method);
    Ok(client
        .server_streaming(Request::new(()), path, Undecoded)
        .await?
        .into_inner()
        .boxed())
}

/// About how much memory each item of the message will take.
pub fn item_sizes(message: &[u8]) -> Result<Vec<usize>, Status> {
    let (mut sizes, mut total) = (Vec::new(), 0);
    for (tag, content) in parts(message) {
        // An item's deepest list is in a message of its own.
        let entries = 1 + if tag == ITEMS { repeats(content, 2) } else { 0 };
        total += entries;
        if total > MAX_ENTRIES {
            let why = format!(
                "a message of the provider has more than {MAX_ENTRIES} entries in its lists"
            );
            return Err(Status::resource_exhausted(why));
        }
        sizes.extend((tag == ITEMS).then_some(content.len() + entries * ENTRY_BYTES));
    }
    Ok(sizes)
}

/// How often a field occurs again, down to this depth. Text that happens to read as a message adds a few.
fn repeats(message: &[u8], depth: u8) -> usize {
    let mut seen = 0u64;
    let count = |(tag, content): (u32, &[u8])| {
        let bit = 1 << (tag % u64::BITS);
        let again = seen & bit != 0;
        seen |= bit;
        usize::from(again)
            + if depth > 1 {
                repeats(content, depth - 1)
            } else {
                0
            }
    };
    parts(message).map(count).sum()
}

/// The strings and messages in a message, with their tags, as far as it is well formed.
fn parts(mut rest: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let (tag, kind) = decode_key(&mut rest).ok()?;
            if kind == WireType::LengthDelimited {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                return Some((tag, rest.split_off(..length)?));
            }
            skip_field(kind, tag, &mut rest, DecodeContext::default()).ok()?;
        }
        None
    })
}

struct Undecoded;

impl Codec for Undecoded {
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

impl Encoder for Undecoded {
    type Error = Status;
    type Item = ();

    fn encode(&mut self, (): (), _: &mut EncodeBuf<'_>) -> Result<(), Status> {
        Ok(())
    }
}

impl Decoder for Undecoded {
    type Error = Status;
    type Item = Bytes;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(source.copy_to_bytes(source.remaining())))
    }
}
