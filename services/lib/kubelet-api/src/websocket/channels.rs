//! The `channel.k8s.io` protocols, in which each message begins with the number of its channel.
//!
//! A client opens no channels: the request's query says which there are. So this module opens a
//! SPDY stream for each, on the client's behalf.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use farnode_spdy::{
    SpdyError,
    codec::{Frame, Headers},
};
use futures::{SinkExt, StreamExt, TryStreamExt, future::ready, stream};
use tokio_tungstenite::tungstenite::Message;

use super::socket::{FrameInput, FrameOutput, MessageSocket};

/// In version 5, the message `[255, N]` ends the client's data on channel N.
const CLOSE_SIGNAL: u8 = 255;

/// How a channel's number and data are written in a message.
#[derive(Clone, Copy, PartialEq)]
pub enum ChannelEncoding {
    /// A byte, and then the data.
    Binary,
    /// The same, with [`CLOSE_SIGNAL`].
    BinaryWithClose,
    /// The character that many places after `0`, and then the data in base64.
    Base64,
}

/// One channel of a connection.
pub struct ChannelSpec {
    /// It must be below the encoding's [`ChannelEncoding::channel_limit`].
    pub number: u8,
    /// What a SPDY client would open the stream with.
    pub headers: Headers,
    /// The channel's first message, which is sent unasked.
    pub greeting: Option<Vec<u8>>,
}

/// The frames that stand for the client's messages, and the way back. `channels` must be in the
/// order of their numbers.
pub fn frames(
    socket: MessageSocket,
    encoding: ChannelEncoding,
    channels: Vec<ChannelSpec>,
) -> (FrameInput, FrameOutput) {
    let mut openings = Vec::new();
    let mut greetings = HashMap::new();
    for channel in channels {
        let stream = stream_id(channel.number);
        openings.push(Ok(Frame::Open {
            stream,
            headers: channel.headers,
            fin: false,
        }));
        if let Some(greeting) = channel.greeting {
            greetings.insert(stream, greeting);
        }
    }

    let data = socket
        .input
        .try_filter_map(move |message| ready(encoding.decode(message)));
    let output = socket.output.with_flat_map(move |frame| {
        let message = match frame {
            Frame::Reply { stream } => greetings
                .remove(&stream)
                .map(|greeting| encoding.encode(stream, &greeting)),
            Frame::Data { stream, data, .. } if !data.is_empty() => {
                Some(encoding.encode(stream, &data))
            }
            // A kubelet sends no pings, and does not say that a channel has ended.
            _ => None,
        };
        stream::iter(message.map(Ok))
    });
    (stream::iter(openings).chain(data).boxed(), Box::pin(output))
}

/// A SPDY client's streams have odd IDs.
fn stream_id(channel: u8) -> u32 {
    u32::from(channel) * 2 + 1
}

fn channel_number(stream_id: u32) -> u8 {
    (stream_id / 2) as u8
}

impl ChannelEncoding {
    /// How many channels can be told apart.
    pub fn channel_limit(self) -> usize {
        match self {
            Self::Binary | Self::BinaryWithClose => usize::from(CLOSE_SIGNAL),
            // The characters from `0` to the end of ASCII.
            Self::Base64 => 80,
        }
    }

    /// `None` for an empty message, which clients send to keep a connection open.
    fn decode(self, message: Bytes) -> Result<Option<Frame>, SpdyError> {
        let Some((&first, rest)) = message.split_first() else {
            return Ok(None);
        };
        let data_frame = |channel, data, fin| Frame::Data {
            stream: stream_id(channel),
            data,
            fin,
        };
        let frame = match self {
            Self::BinaryWithClose if first == CLOSE_SIGNAL => match rest {
                [channel] => data_frame(*channel, Bytes::new(), true),
                _ => return Err(SpdyError::Carrier("a close signal must name one channel")),
            },
            Self::Binary | Self::BinaryWithClose => data_frame(first, message.slice(1..), false),
            Self::Base64 => data_frame(first.wrapping_sub(b'0'), decode_base64(rest)?, false),
        };
        Ok(Some(frame))
    }

    fn encode(self, stream_id: u32, data: &[u8]) -> Message {
        let channel = channel_number(stream_id);
        match self {
            Self::Binary | Self::BinaryWithClose => Message::binary([&[channel], data].concat()),
            Self::Base64 => {
                let mut text = String::from(char::from(b'0' + channel));
                BASE64_STANDARD.encode_string(data, &mut text);
                Message::text(text)
            }
        }
    }
}

/// Like a kubelet, it skips line breaks, which many encoders put in.
fn decode_base64(text: &[u8]) -> Result<Bytes, SpdyError> {
    let mut text = text.to_vec();
    text.retain(|byte| !matches!(byte, b'\r' | b'\n'));
    match BASE64_STANDARD.decode(text) {
        Ok(data) => Ok(data.into()),
        Err(_) => Err(SpdyError::Carrier("a message is not base64")),
    }
}

#[cfg(test)]
mod tests {
    use super::{ChannelEncoding::*, *};

    fn decoded(encoding: ChannelEncoding, message: &'static [u8]) -> String {
        match encoding.decode(message.into()) {
            Ok(Some(Frame::Data { stream, data, fin })) => {
                format!("{} {data:?} {fin}", channel_number(stream))
            }
            Ok(other) => format!("{other:?}"),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_encoding_reads_its_own_messages() {
        assert_eq!(decoded(Binary, b"\x04hi"), r#"4 b"hi" false"#);
        assert_eq!(decoded(Binary, b""), "None");
        assert_eq!(decoded(Binary, b"\xff\x00"), r#"255 b"\0" false"#);
        assert_eq!(decoded(BinaryWithClose, b"\xff\x00"), r#"0 b"" true"#);
        assert!(decoded(BinaryWithClose, b"\xff").contains("one channel"));
        assert_eq!(decoded(Base64, b"4aG\r\nk=\n"), r#"4 b"hi" false"#);
        assert_eq!(decoded(Base64, b"0!"), "a message is not base64");
    }

    #[test]
    fn the_last_channel_of_each_encoding_comes_back_as_itself() {
        for encoding in [Binary, BinaryWithClose, Base64] {
            let stream = stream_id(encoding.channel_limit() as u8 - 1);
            let message = encoding.encode(stream, b"\xff").into_data();
            let expected = Frame::Data {
                stream,
                data: Bytes::from_static(b"\xff"),
                fin: false,
            };
            assert_eq!(encoding.decode(message).unwrap(), Some(expected));
        }
    }
}
