//! The frames of the SPDY/3.1 subset that Kubernetes uses, to and from bytes.
//!
//! This file does no I/O and imports nothing from its crate, so that the fuzzer can build it alone.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

/// The preset zlib dictionary of header blocks: section 2.6.10.1 of the SPDY/3 specification.
const DICTIONARY: &[u8] = include_bytes!("dictionary.bin");

/// The largest body of a frame that the decoder accepts.
pub const MAX_FRAME_BYTES: usize = 1 << 20;

/// The largest header block that the decoder accepts, after decompression.
pub const MAX_HEADER_BYTES: usize = 16 << 10;

/// Every frame begins with a 32-bit word, 8 bits of flags, and the body's length in 24 bits. The
/// word of a data frame is its stream's ID. That of a control frame holds the `CONTROL` bit, 15
/// bits of version, and 16 bits of type.
const PREFIX_BYTES: usize = 8;
const CONTROL: u32 = 1 << 31;
const VERSION: u32 = 3;

/// A stream's ID takes 31 bits of its word.
const STREAM_ID_MASK: u32 = !CONTROL;

/// The flag of the last frame that one side sends on a stream.
const FIN: u8 = 1;

// The types of control frames.
const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;

/// SYN_STREAM's associated stream, priority and slot, which Kubernetes does not use.
const SYN_STREAM_UNUSED_BYTES: usize = 6;

/// Names and values, in their order. The decoder puts names in lower case.
pub type Headers = Vec<(String, String)>;

/// A frame, less the fields that Kubernetes does not use.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// SYN_STREAM: opens a stream.
    Open {
        /// The new stream's ID.
        stream: u32,
        /// What the stream is for, such as `streamtype: stdin`.
        headers: Headers,
        /// Set if the sender will send no data on the stream.
        fin: bool,
    },
    /// SYN_REPLY: accepts a stream.
    Reply {
        /// The accepted stream's ID.
        stream: u32,
    },
    /// Carries data. A HEADERS frame is decoded as this too, with no data, since it can end a
    /// stream.
    Data {
        /// The stream's ID.
        stream: u32,
        /// The data, which may be empty.
        data: Bytes,
        /// Set if the sender will send no more on the stream.
        fin: bool,
    },
    /// RST_STREAM: aborts a stream in both directions.
    Reset {
        /// The aborted stream's ID.
        stream: u32,
        /// SPDY's code for the cause.
        status: u32,
    },
    /// PING, with an ID that the other side echoes: odd from a client, and even from a server.
    Ping(u32),
    /// GOAWAY: the sender accepts no new streams.
    GoAway,
}

/// Why bytes could not be decoded.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CodecError {
    /// A frame announces a body above [`MAX_FRAME_BYTES`].
    #[error("a frame is larger than {MAX_FRAME_BYTES} bytes")]
    FrameTooLarge,
    /// A header block inflates to more than [`MAX_HEADER_BYTES`].
    #[error("a stream's headers are larger than {MAX_HEADER_BYTES} bytes")]
    HeadersTooLarge,
    /// A control frame has another version.
    #[error("a frame is not of SPDY version 3")]
    Version,
    /// A control frame is too short, or its header block is invalid.
    #[error("a frame is malformed")]
    Malformed,
}

/// Decodes one direction of one connection. All of its header blocks form one zlib stream, so the
/// decoder must see every frame, in order.
pub struct Decoder {
    zlib: Decompress,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            zlib: Decompress::new(true),
        }
    }
}

impl Decoder {
    /// Takes the next frame off the buffer, or returns `None` if it is not whole yet.
    ///
    /// Types that [`Frame`] lacks are skipped. WINDOW_UPDATE is among them, since Kubernetes has no
    /// flow control. After an error, the rest of the connection cannot be decoded.
    pub fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, CodecError> {
        while let Some(mut prefix) = buffer.get(..PREFIX_BYTES) {
            let word = prefix.get_u32();
            let flags = prefix.get_u8();
            let length = prefix.get_uint(3) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(CodecError::FrameTooLarge);
            }
            if buffer.len() < PREFIX_BYTES + length {
                break;
            }

            let whole = buffer.split_to(PREFIX_BYTES + length).freeze();
            if let Some(frame) = self.frame(word, flags, whole.slice(PREFIX_BYTES..))? {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    /// `None` for a type of frame that is skipped.
    fn frame(
        &mut self,
        word: u32,
        flags: u8,
        mut body: Bytes,
    ) -> Result<Option<Frame>, CodecError> {
        let fin = flags & FIN != 0;
        if word & CONTROL == 0 {
            return Ok(Some(Frame::Data {
                stream: word,
                data: body,
                fin,
            }));
        }
        let version = (word & !CONTROL) >> 16;
        if version != VERSION {
            return Err(CodecError::Version);
        }

        let frame = match word as u16 {
            SYN_STREAM => {
                let stream = take_stream_id(&mut body)?;
                let block = body.get(SYN_STREAM_UNUSED_BYTES..);
                let headers = self.headers(block.ok_or(CodecError::Malformed)?)?;
                Frame::Open {
                    stream,
                    headers,
                    fin,
                }
            }
            // The headers of the next two are decoded only to keep the zlib stream in step.
            SYN_REPLY => {
                let stream = take_stream_id(&mut body)?;
                self.headers(&body)?;
                Frame::Reply { stream }
            }
            HEADERS => {
                let stream = take_stream_id(&mut body)?;
                self.headers(&body)?;
                let data = Bytes::new();
                Frame::Data { stream, data, fin }
            }
            RST_STREAM => Frame::Reset {
                stream: take_stream_id(&mut body)?,
                status: take_u32(&mut body)?,
            },
            PING => Frame::Ping(take_u32(&mut body)?),
            GOAWAY => Frame::GoAway,
            _ => return Ok(None),
        };
        Ok(Some(frame))
    }

    fn headers(&mut self, compressed: &[u8]) -> Result<Headers, CodecError> {
        let block = self.inflate(compressed)?;
        let mut rest = &block[..];
        let count = take_u32(&mut rest)?;

        let mut headers = Headers::new();
        for _ in 0..count {
            let name = take_text(&mut rest)?.to_ascii_lowercase();
            let value = take_text(&mut rest)?.to_owned();
            headers.push((name, value));
        }
        Ok(headers)
    }

    fn inflate(&mut self, mut input: &[u8]) -> Result<Vec<u8>, CodecError> {
        // zlib never grows its output, so a block that inflates without end costs only this much.
        let mut block = Vec::with_capacity(MAX_HEADER_BYTES + 1);
        while !input.is_empty() {
            let read_before = self.zlib.total_in();
            let written_before = block.len();
            let result = self
                .zlib
                .decompress_vec(input, &mut block, FlushDecompress::Sync);
            let read = (self.zlib.total_in() - read_before) as usize;
            input = input.get(read..).ok_or(CodecError::Malformed)?;
            if block.len() > MAX_HEADER_BYTES {
                return Err(CodecError::HeadersTooLarge);
            }

            let made_progress = read > 0 || block.len() > written_before;
            match result {
                Ok(_) if made_progress => {}
                Err(error) if error.needs_dictionary().is_some() => {
                    self.zlib
                        .set_dictionary(DICTIONARY)
                        .map_err(|_| CodecError::Malformed)?;
                }
                _ => return Err(CodecError::Malformed),
            }
        }
        Ok(block)
    }
}

fn take_u32(input: &mut impl Buf) -> Result<u32, CodecError> {
    input.try_get_u32().map_err(|_| CodecError::Malformed)
}

fn take_stream_id(input: &mut impl Buf) -> Result<u32, CodecError> {
    Ok(take_u32(input)? & STREAM_ID_MASK)
}

/// Takes a length, and that many bytes of UTF-8.
fn take_text<'a>(input: &mut &'a [u8]) -> Result<&'a str, CodecError> {
    let length = take_u32(input)? as usize;
    let bytes = input.split_off(..length).ok_or(CodecError::Malformed)?;
    str::from_utf8(bytes).map_err(|_| CodecError::Malformed)
}

/// Encodes one direction of one connection. All of its header blocks form one zlib stream, so every
/// frame that is encoded must be sent, in order.
pub struct Encoder {
    zlib: Compress,
}

impl Default for Encoder {
    fn default() -> Self {
        let mut zlib = Compress::new(Compression::fast(), true);
        // Setting a dictionary can fail only after data has been compressed.
        let _ = zlib.set_dictionary(DICTIONARY);
        Self { zlib }
    }
}

impl Encoder {
    /// Appends a frame to `output`. The caller must keep its data within [`MAX_FRAME_BYTES`].
    pub fn encode(&mut self, frame: &Frame, output: &mut Vec<u8>) {
        let mut body = Vec::new();
        let kind = match frame {
            Frame::Data { stream, data, .. } => {
                put_frame(output, *stream, flags(frame), data);
                return;
            }
            Frame::Open {
                stream, headers, ..
            } => {
                body.put_u32(*stream);
                body.put_bytes(0, SYN_STREAM_UNUSED_BYTES);
                body.extend(self.headers(headers));
                SYN_STREAM
            }
            Frame::Reply { stream } => {
                body.put_u32(*stream);
                body.extend(self.headers(&[]));
                SYN_REPLY
            }
            Frame::Reset { stream, status } => {
                body.put_u32(*stream);
                body.put_u32(*status);
                RST_STREAM
            }
            Frame::Ping(id) => {
                body.put_u32(*id);
                PING
            }
            Frame::GoAway => {
                body.put_u32(0); // The last stream that was accepted.
                body.put_u32(0); // The status: OK.
                GOAWAY
            }
        };
        let word = CONTROL | (VERSION << 16) | u32::from(kind);
        put_frame(output, word, flags(frame), &body);
    }

    fn headers(&mut self, headers: &[(String, String)]) -> Vec<u8> {
        let mut block = Vec::new();
        block.put_u32(headers.len() as u32);
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            block.put_u32(text.len() as u32);
            block.extend_from_slice(text.as_bytes());
        }
        self.compress(&block)
    }

    /// Compresses any bytes as the next header block. The fuzzer makes invalid blocks with this.
    pub fn compress(&mut self, block: &[u8]) -> Vec<u8> {
        // This is more room than deflate can ever need, so one call compresses everything.
        let mut compressed = Vec::with_capacity(block.len() * 2 + 128);
        let _ = self
            .zlib
            .compress_vec(block, &mut compressed, FlushCompress::Sync);
        compressed
    }
}

fn flags(frame: &Frame) -> u8 {
    match frame {
        Frame::Open { fin: true, .. } | Frame::Data { fin: true, .. } => FIN,
        _ => 0,
    }
}

fn put_frame(output: &mut Vec<u8>, word: u32, flags: u8, body: &[u8]) {
    output.put_u32(word);
    output.put_u8(flags);
    output.put_uint(body.len() as u64, 3);
    output.extend_from_slice(body);
}

// A released name.
#[doc(hidden)]
pub use CodecError as Error;
