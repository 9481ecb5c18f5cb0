//! The packets of a file's first sound track, and whether they are all there.

use std::io::{self, Read, Seek};

use anekit_mil::{Error, Result, bail, ensure, invalid};
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as Failure;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;

use super::{Piece, RATE};

pub const CONVERT: &str = "`ffmpeg -i FILE sound.wav` converts all of it that can be read";
/// A header and its packets may differ by an encoder's padding.
const SLACK_SECONDS: f64 = 0.25;
/// A program that writes WAV to a pipe does not know the length yet, and gives one at least as large as this.
const OPEN_LENGTH: u32 = 0x7fff_0000;
/// No codec has longer packets, whatever a damaged file says.
const MOST_PACKET_SECONDS: f64 = 1.0;

/// The first bytes of a file.
pub struct Head {
    pub bytes: Vec<u8>,
}

impl Head {
    pub fn read(reader: &mut impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        reader.take(8).read_to_end(&mut bytes).map_err(unreadable)?;
        ensure!(!bytes.is_empty(), "it is empty; give a file that holds sound");
        Ok(Self { bytes })
    }

    pub fn is_mp4(&self) -> bool {
        self.bytes.get(4..) == Some(b"ftyp")
    }

    fn is_open_ended(&self) -> bool {
        let length = self.bytes.strip_prefix(b"RIFF").and_then(<[u8]>::first_chunk);
        length.is_some_and(|&length| u32::from_le_bytes(length) >= OPEN_LENGTH)
    }
}

pub struct Packets {
    format: Box<dyn FormatReader>,
    track: Track,
    is_open_ended: bool,
    /// Of the packets so far.
    seconds: f64,
    /// Of those that the decoder refused.
    pub lost_seconds: f64,
    has_sound: bool,
}

struct Track {
    id: u32,
    decoder: Box<dyn AudioDecoder>,
    /// The seconds in one unit of a packet's duration.
    tick: f64,
    /// The seconds that the header promises.
    promised: Option<f64>,
}

impl Packets {
    pub fn open(source: Box<dyn MediaSource>, head: &Head) -> Result<Self> {
        Self::of_stream(MediaSourceStream::new(source, Default::default()), head)
    }

    fn of_stream(stream: MediaSourceStream<'static>, head: &Head) -> Result<Self> {
        let probed = symphonia::default::get_probe().probe(
            &Hint::new(),
            stream,
            Default::default(),
            Default::default(),
        );
        let format = probed.map_err(|failure| match failure {
            Failure::Unsupported(_) if head.is_mp4() => {
                invalid!("it lacks its index, so it is cut short or unfinished; get the whole file")
            }
            Failure::Unsupported(_) => invalid!(
                "it is not sound in a known format; give WAV, FLAC, MP3, M4A or Ogg Vorbis, or convert it with \
                 `ffmpeg -i FILE sound.wav`"
            ),
            failure => explain(failure),
        })?;
        let track = Track::of(format.as_ref())?;
        Ok(Self {
            format,
            track,
            is_open_ended: head.is_open_ended(),
            seconds: 0.0,
            lost_seconds: 0.0,
            has_sound: false,
        })
    }

    /// Reads to the end and starts again. It also gives the seconds that there are.
    pub fn measured(mut self, head: &Head) -> Result<(Self, f64)> {
        while self.next()?.is_some() {}
        let mut stream = self.format.into_inner();
        stream.rewind().map_err(unreadable)?;
        Ok((Self::of_stream(stream, head)?, self.seconds))
    }

    /// The mean of the channels of the next packet. A damaged one is silence, as it is in a player.
    pub fn decode_next(&mut self) -> Result<Option<Piece>> {
        let Some(packet) = self.next()? else {
            ensure!(self.has_sound || self.lost_seconds == 0.0, "none of it can be decoded; {CONVERT}");
            ensure!(self.has_sound, "it holds no sound; give a recording that is not empty");
            return Ok(None);
        };
        let seconds = self.track.seconds_of(&packet).min(MOST_PACKET_SECONDS);
        let sound = match self.track.decoder.decode(&packet) {
            Ok(sound) => sound,
            Err(failure @ Failure::Unsupported(_)) => return Err(unsupported(failure)),
            Err(_) => {
                self.lost_seconds += seconds;
                let samples = vec![0.0; (seconds * RATE as f64).round() as usize];
                return Ok(Some(Piece { samples, rate: RATE as u32 }));
            }
        };
        self.has_sound |= !sound.is_empty();
        let mut interleaved: Vec<f32> = Vec::new();
        sound.copy_to_vec_interleaved(&mut interleaved);
        let mean = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
        let samples = interleaved.chunks(sound.num_planes().max(1)).map(mean).collect();
        Ok(Some(Piece { samples, rate: sound.spec().rate() }))
    }

    fn next(&mut self) -> Result<Option<Packet>> {
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id == self.track.id => {
                    self.seconds += self.track.seconds_of(&packet);
                    return Ok(Some(packet));
                }
                Ok(Some(_)) => {}
                Ok(None) => return self.check_length().map(|()| None),
                // Ogg streams may follow one another in a file.
                Err(Failure::ResetRequired) => self.track = Track::of(self.format.as_ref())?,
                Err(failure) if is_early_end(&failure) && self.is_open_ended => return Ok(None),
                Err(failure) if self.seconds == 0.0 => return Err(explain(failure)),
                Err(failure) => return Err(self.check_length().err().unwrap_or_else(|| explain(failure))),
            }
        }
    }

    fn check_length(&self) -> Result<()> {
        let Some(promised) = self.track.promised.filter(|_| !self.is_open_ended) else { return Ok(()) };
        ensure!(
            self.seconds + SLACK_SECONDS.min(promised / 4.0) >= promised,
            "it is truncated: its header promises {promised:.1} s, and it holds {:.1}; get the whole file, or \
             {CONVERT}",
            self.seconds
        );
        Ok(())
    }
}

impl Track {
    fn seconds_of(&self, packet: &Packet) -> f64 {
        packet.block_dur().get() as f64 * self.tick
    }

    fn of(format: &dyn FormatReader) -> Result<Self> {
        let track = format.default_track(TrackType::Audio);
        let Some((track, codec)) =
            track.and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)))
        else {
            bail!("it has no sound track; give a file that holds sound");
        };
        // Without a tag that counts its frames, an MP3's length is a guess, at which gapless decoding would stop.
        let is_guess = codec.codec == CODEC_ID_MP3 && track.delay.is_none();
        let options = AudioDecoderOptions::default().gapless(codec.codec != CODEC_ID_MP3);
        if codec.codec == CODEC_ID_OPUS {
            return Err(unsupported("it is Opus"));
        }
        let decoder =
            symphonia::default::get_codecs().make_audio_decoder(codec, &options).map_err(unsupported)?;
        let tick =
            track.time_base.map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()));
        let promised = track.duration.filter(|_| !is_guess).map(|duration| duration.get() as f64 * tick);
        Ok(Self { id: track.id, decoder, tick, promised })
    }
}

fn is_early_end(failure: &Failure) -> bool {
    matches!(failure, Failure::IoError(error) if error.kind() == io::ErrorKind::UnexpectedEof)
}

fn explain(failure: Failure) -> Error {
    match failure {
        _ if is_early_end(&failure) => invalid!("it is truncated; get the whole file, or {CONVERT}"),
        Failure::IoError(error) => unreadable(error),
        _ => invalid!("it is damaged or cut short ({failure}); {CONVERT}"),
    }
}

fn unsupported(cause: impl std::fmt::Display) -> Error {
    invalid!("its kind of compression is not supported ({cause}); {CONVERT}")
}

pub fn unreadable(error: io::Error) -> Error {
    invalid!("it cannot be read: {error}")
}
