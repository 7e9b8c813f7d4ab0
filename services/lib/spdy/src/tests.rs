//! Tests of the codec's round trip, and of the server's limits.

use std::{io, time::Duration};

use bytes::BytesMut;
use futures::{SinkExt, StreamExt, sink, stream};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tokio::{io::AsyncWriteExt, sync::mpsc, time::Instant};

use crate::{
    ConnectionRules, SpdyError, SpdyStream, SpdyTimeouts, StallEnds,
    codec::{CodecError, Decoder, Encoder, Frame, MAX_FRAME_BYTES},
    error::MAX_STREAMS,
    inbox::{CONNECTION_BYTES, STREAM_BYTES},
    serve, serve_frames,
};

const TIMEOUTS: SpdyTimeouts = SpdyTimeouts {
    idle: Duration::from_secs(3600),
    stall: Duration::from_secs(300),
};

const FORWARDING: ConnectionRules = ConnectionRules {
    timeouts: TIMEOUTS,
    stall_ends: StallEnds::Stream,
    grace: Duration::from_secs(30),
};

fn encoded(frames: impl IntoIterator<Item = Frame>) -> Vec<u8> {
    let mut encoder = Encoder::default();
    let mut output = Vec::new();
    for frame in frames {
        encoder.encode(&frame, &mut output);
    }
    output
}

/// Decodes input that arrives in pieces of this size.
fn decoded(input: &[u8], piece_bytes: usize) -> Result<Vec<Frame>, CodecError> {
    let mut decoder = Decoder::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for piece in input.chunks(piece_bytes) {
        buffer.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut buffer)? {
            frames.push(frame);
        }
    }
    Ok(frames)
}

fn frame() -> impl Strategy<Value = Frame> {
    let stream = || 0..1u32 << 31;
    let text = || vec(proptest::char::range('a', 'z'), 0..40).prop_map(String::from_iter);
    let headers = vec((text(), text()), 0..5);
    let bytes = vec(any::<u8>(), 0..300);
    prop_oneof![
        (stream(), headers, any::<bool>()).prop_map(|(stream, headers, fin)| Frame::Open {
            stream,
            headers,
            fin
        }),
        (stream(), bytes, any::<bool>()).prop_map(|(stream, bytes, fin)| Frame::Data {
            stream,
            data: bytes.into(),
            fin
        }),
        (stream(), any::<u32>()).prop_map(|(stream, status)| Frame::Reset { stream, status }),
        stream().prop_map(|stream| Frame::Reply { stream }),
        any::<u32>().prop_map(Frame::Ping),
        Just(Frame::GoAway),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn frames_survive_being_cut_anywhere(frames in vec(frame(), 0..12), piece in 1..200usize) {
        prop_assert_eq!(decoded(&encoded(frames.clone()), piece), Ok(frames));
    }

    #[test]
    fn damaged_input_gives_the_same_answer_however_it_is_cut(
        frames in vec(frame(), 1..8),
        damage in vec(any::<(usize, u8)>(), 1..4),
        piece in 1..50usize,
    ) {
        let mut input = encoded(frames);
        let length = input.len();
        for (at, byte) in damage {
            input[at % length] = byte;
        }
        prop_assert_eq!(decoded(&input, piece), decoded(&input, length));
    }
}

fn open(stream: u32) -> Frame {
    Frame::Open {
        stream,
        headers: Vec::new(),
        fin: false,
    }
}

fn zeros(bytes: usize) -> Frame {
    zeros_on(1, bytes)
}

fn zeros_on(stream: u32, bytes: usize) -> Frame {
    Frame::Data {
        stream,
        data: vec![0; bytes].into(),
        fin: false,
    }
}

struct ClosedConnection {
    error: String,
    took_all_input: bool,
}

/// Sends the bytes to a server whose handler keeps every stream and reads none.
async fn serve_unread(input: Vec<u8>) -> ClosedConnection {
    let (client, server) = tokio::io::duplex(1 << 16);
    let (mut answers, mut requests) = tokio::io::split(client);
    let keep_all = async |mut streams: mpsc::Receiver<SpdyStream>| {
        let mut kept = Vec::new();
        while streams.recv_many(&mut kept, 1).await > 0 {}
    };

    let mut sink = tokio::io::sink();
    let (served, sent, _) = tokio::join!(
        serve(server, TIMEOUTS, keep_all),
        requests.write_all(&input),
        tokio::io::copy(&mut answers, &mut sink)
    );
    ClosedConnection {
        error: served.unwrap_err().to_string(),
        took_all_input: sent.is_ok(),
    }
}

#[tokio::test(start_paused = true)]
async fn passing_a_limit_closes_the_connection() {
    let prefix_of_a_large_frame = encoded([zeros(MAX_FRAME_BYTES + 1)])[..8].to_vec();
    let large_headers = encoded([Frame::Open {
        stream: 1,
        headers: vec![("a".into(), "x".repeat(20 << 20))],
        fin: false,
    }]);
    assert!(large_headers.len() < MAX_FRAME_BYTES);
    let many_streams = encoded((0..=MAX_STREAMS as u32).map(|index| open(index * 2 + 1)));

    for (input, expected) in [
        (prefix_of_a_large_frame, "frame is larger"),
        (large_headers, "headers are larger"),
        (many_streams, "more than 1024 streams"),
        (encoded([open(3), open(3)]), "stream's ID"),
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "frame is larger"),
        (encoded([open(1), Frame::Ping(1)]), "idle"),
    ] {
        let error = serve_unread(input).await.error;
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_stops_the_connection_from_being_read() {
    const FRAME_BYTES: usize = 32 << 10;
    let stream_of = |bytes: usize| {
        let data = std::iter::repeat_n(zeros(FRAME_BYTES), bytes / FRAME_BYTES);
        encoded([open(1)].into_iter().chain(data))
    };

    let at_the_limit = serve_unread(stream_of(STREAM_BYTES)).await;
    assert!(at_the_limit.took_all_input);

    let beyond = serve_unread(stream_of(STREAM_BYTES + (1 << 20))).await;
    assert!(!beyond.took_all_input);
    assert!(beyond.error.contains("not been taken"), "{}", beyond.error);
}

/// Sends the frames, of which the last is a byte for the last of `streams`. The handler reads only
/// that stream, and the client reads nothing. Returns how long the byte took.
async fn time_to_last_stream(streams: u32, frames: Vec<Frame>) -> Result<Duration, SpdyError> {
    let last_id = streams * 2 - 1;
    let opens = (1..=last_id).step_by(2).map(open);
    let frames = opens.chain(frames).chain([zeros_on(last_id, 1)]);
    let input = stream::iter(frames).map(Ok).chain(stream::pending());
    let unread_output = sink::unfold((), |(), _: Frame| std::future::pending::<io::Result<()>>());

    let began = Instant::now();
    let mut took = None;
    let handler = async |mut opened: mpsc::Receiver<SpdyStream>| {
        let mut kept = Vec::new();
        while kept.len() < streams as usize {
            kept.extend(opened.recv().await);
        }
        let mut last = kept.pop().unwrap();
        tokio::select! {
            biased;
            () = kept[0].writer.write(vec![0; 8 << 20]) => panic!("nobody reads this"),
            _ = last.reader.read() => took = Some(began.elapsed()),
        }
    };
    let served = serve_frames(input, unread_output, FORWARDING, handler).await;
    took.ok_or_else(|| served.unwrap_err())
}

#[tokio::test(start_paused = true)]
async fn streams_that_stall_in_both_directions_hold_up_no_other_within_their_limit() {
    let mut frames = vec![zeros_on(1, STREAM_BYTES)];
    frames.extend(std::iter::repeat_n(zeros_on(3, 128), STREAM_BYTES / 128));
    frames.extend(std::iter::repeat_n(Frame::Ping(1), 100));
    assert_eq!(
        time_to_last_stream(3, frames).await.unwrap(),
        Duration::ZERO
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_beyond_its_limit_is_reset_and_the_others_go_on() {
    let frames = vec![zeros(STREAM_BYTES + 1), zeros(STREAM_BYTES)];
    assert_eq!(
        time_to_last_stream(2, frames).await.unwrap(),
        TIMEOUTS.stall
    );
}

#[tokio::test(start_paused = true)]
async fn all_streams_together_have_a_limit_too() {
    let full = (CONNECTION_BYTES / STREAM_BYTES) as u32;
    let frames = (0..full).map(|index| zeros_on(index * 2 + 1, STREAM_BYTES));
    let result = time_to_last_stream(full + 1, frames.collect()).await;
    assert!(matches!(result, Err(SpdyError::Stalled)), "{result:?}");
}

#[tokio::test(start_paused = true)]
async fn in_its_grace_a_handler_reads_what_a_client_sent_before_it_left() {
    let input = stream::iter([open(1), zeros(5)]).map(Ok);
    let output = sink::drain().sink_map_err(|never| match never {});
    let mut received = Vec::new();
    let handler = async |mut opened: mpsc::Receiver<SpdyStream>| {
        let stream = opened.recv().await.unwrap();
        tokio::time::sleep(FORWARDING.grace / 2).await;
        received = stream.reader.into_stream().collect().await;
        stream.writer.write(vec![0; 80 << 20]).await;
        panic!("endless output was taken with nobody to send it to");
    };
    let began = Instant::now();
    serve_frames(input, output, FORWARDING, handler)
        .await
        .unwrap();
    assert_eq!(received.concat(), [0; 5]);
    assert_eq!(began.elapsed(), FORWARDING.grace);
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_loses_nothing_that_the_client_has_sent() {
    let sent = 3 * STREAM_BYTES;
    let input = stream::iter([open(1), zeros(sent)]).map(Ok);
    let broken = sink::unfold((), |(), _: Frame| async {
        Err(io::ErrorKind::BrokenPipe.into())
    });
    let mut received = 0;
    let echo = async |mut opened: mpsc::Receiver<SpdyStream>| {
        let mut stream = opened.recv().await.unwrap();
        tokio::time::sleep(FORWARDING.grace / 2).await;
        while let Some(data) = stream.reader.read().await {
            received += data.len();
            stream.writer.write(data).await;
        }
    };
    serve_frames(input, broken, FORWARDING, echo)
        .await
        .unwrap_err();
    assert_eq!(received, sent);
}
