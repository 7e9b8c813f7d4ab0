//! The frames of the SPDY/3.1 subset that Kubernetes uses. Pure, and free of the rest of the crate, for the fuzzer.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

/// The preset zlib dictionary of header blocks: section 2.6.10.1 of the SPDY/3 specification.
const DICTIONARY: &[u8] = include_bytes!("dictionary.bin");

pub const MAX_FRAME_BYTES: usize = 1 << 20;

/// After decompression.
pub const MAX_HEADER_BYTES: usize = 16 << 10;

const VERSION: u16 = 3;
const CONTROL: u32 = 1 << 31;
const FIN: u8 = 1;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;

pub type Headers = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Open {
        stream: u32,
        headers: Headers,
        fin: bool,
    },
    Reply {
        stream: u32,
    },
    Data {
        stream: u32,
        data: Bytes,
        fin: bool,
    },
    Reset {
        stream: u32,
        status: u32,
    },
    Ping(u32),
    GoAway,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("a frame is larger than {MAX_FRAME_BYTES} bytes")]
    FrameTooLarge,
    #[error("a stream's headers are larger than {MAX_HEADER_BYTES} bytes")]
    HeadersTooLarge,
    #[error("a frame is not of SPDY version 3")]
    Version,
    #[error("a frame is malformed")]
    Malformed,
}

/// All header blocks of one direction are one zlib stream, so each must be decoded, and in order.
pub struct Decoder(Decompress);

impl Default for Decoder {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl Decoder {
    /// Takes the next frame off the buffer, if it is whole. Frames that carry nothing for us are passed over: among
    /// them WINDOW_UPDATE, as Kubernetes' peers have no flow control. After an error the connection is unusable.
    pub fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, Error> {
        while let Some(mut head) = buffer.get(..8) {
            let (word, flags, length) = (head.get_u32(), head.get_u8(), head.get_uint(3) as usize);
            if length > MAX_FRAME_BYTES {
                return Err(Error::FrameTooLarge);
            }
            if buffer.len() < 8 + length {
                break;
            }
            let (mut body, fin) = (
                buffer.split_to(8 + length).freeze().slice(8..),
                flags & FIN != 0,
            );
            if word & CONTROL == 0 {
                return Ok(Some(Frame::Data {
                    stream: word,
                    data: body,
                    fin,
                }));
            }
            if (word & !CONTROL) >> 16 != u32::from(VERSION) {
                return Err(Error::Version);
            }
            let mut number = || body.try_get_u32().map_err(|_| Error::Malformed);
            let frame = match word as u16 {
                SYN_STREAM => Frame::Open {
                    stream: number()? & !CONTROL,
                    headers: self.headers(body.get(6..).ok_or(Error::Malformed)?)?,
                    fin,
                },
                kind @ (SYN_REPLY | HEADERS) => {
                    let stream = number()? & !CONTROL;
                    self.headers(&body)?;
                    match kind {
                        SYN_REPLY => Frame::Reply { stream },
                        _ => Frame::Data {
                            stream,
                            data: Bytes::new(),
                            fin,
                        },
                    }
                }
                RST_STREAM => Frame::Reset {
                    stream: number()? & !CONTROL,
                    status: number()?,
                },
                PING => Frame::Ping(number()?),
                GOAWAY => Frame::GoAway,
                _ => continue,
            };
            return Ok(Some(frame));
        }
        Ok(None)
    }

    fn headers(&mut self, compressed: &[u8]) -> Result<Headers, Error> {
        let block = self.inflate(compressed)?;
        let mut rest = &block[..];
        let count = rest.try_get_u32().map_err(|_| Error::Malformed)?;
        let mut text = || {
            let length = rest.try_get_u32().ok()?;
            String::from_utf8(rest.split_off(..length as usize)?.to_vec()).ok()
        };
        (0..count)
            .map(|_| Some((text()?.to_ascii_lowercase(), text()?)))
            .collect::<Option<_>>()
            .ok_or(Error::Malformed)
    }

    fn inflate(&mut self, mut input: &[u8]) -> Result<Vec<u8>, Error> {
        // The output never grows, so a block that inflates without end costs no more than this.
        let mut block = Vec::with_capacity(MAX_HEADER_BYTES + 1);
        while !input.is_empty() {
            let (taken, made) = (self.0.total_in(), block.len());
            let result = self
                .0
                .decompress_vec(input, &mut block, FlushDecompress::Sync);
            input = input
                .get((self.0.total_in() - taken) as usize..)
                .ok_or(Error::Malformed)?;
            match result {
                _ if block.len() > MAX_HEADER_BYTES => return Err(Error::HeadersTooLarge),
                Err(error) if error.needs_dictionary().is_some() => {
                    _ = self
                        .0
                        .set_dictionary(DICTIONARY)
                        .map_err(|_| Error::Malformed)?
                }
                Ok(_) if (self.0.total_in(), block.len()) != (taken, made) => {}
                _ => return Err(Error::Malformed),
            }
        }
        Ok(block)
    }
}

pub struct Encoder(Compress);

impl Default for Encoder {
    fn default() -> Self {
        let mut zlib = Compress::new(Compression::fast(), true);
        // It can fail only once data has been compressed.
        let _ = zlib.set_dictionary(DICTIONARY);
        Self(zlib)
    }
}

impl Encoder {
    /// Appends a frame. Data must be within the limit of a frame.
    pub fn encode(&mut self, frame: &Frame, output: &mut Vec<u8>) {
        let control = |kind: u16| CONTROL | u32::from(VERSION) << 16 | u32::from(kind);
        let numbers = |numbers: &[u32]| {
            numbers
                .iter()
                .flat_map(|number| number.to_be_bytes())
                .collect::<Vec<_>>()
        };
        let (word, fin, body): (_, _, Bytes) = match frame {
            Frame::Data { stream, data, fin } => (*stream, *fin, data.clone()),
            Frame::Open {
                stream,
                headers,
                fin,
            } => (
                control(SYN_STREAM),
                *fin,
                [numbers(&[*stream, 0]), vec![0, 0], self.headers(headers)]
                    .concat()
                    .into(),
            ),
            Frame::Reply { stream } => (
                control(SYN_REPLY),
                false,
                [numbers(&[*stream]), self.headers(&[])].concat().into(),
            ),
            Frame::Reset { stream, status } => (
                control(RST_STREAM),
                false,
                numbers(&[*stream, *status]).into(),
            ),
            Frame::Ping(id) => (control(PING), false, numbers(&[*id]).into()),
            Frame::GoAway => (control(GOAWAY), false, numbers(&[0, 0]).into()),
        };
        output.put_u32(word);
        output.put_u8(if fin { FIN } else { 0 });
        output.put_uint(body.len() as u64, 3);
        output.extend_from_slice(&body);
    }

    fn headers(&mut self, headers: &[(String, String)]) -> Vec<u8> {
        let mut block = Vec::from((headers.len() as u32).to_be_bytes());
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            block.put_u32(text.len() as u32);
            block.extend_from_slice(text.as_bytes());
        }
        self.compress(&block)
    }

    pub fn compress(&mut self, block: &[u8]) -> Vec<u8> {
        // More than deflate can ever need, so one call does it.
        let mut compressed = Vec::with_capacity(block.len() * 2 + 128);
        let _ = self
            .0
            .compress_vec(block, &mut compressed, FlushCompress::Sync);
        compressed
    }
}
