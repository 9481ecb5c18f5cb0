//! Writes the features of a sound file's first window to stdout as fp32, for the tests that compare them with
//! transformers'. It takes the file and the number of mels.

use std::io::Write;

use anekit_formats::sound::Sound;
use anekit_models::speech::Features;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, file, mels] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a sound file and the number of mels".into());
    };
    let features = Features::new(mels.parse()?, 3000);
    let mut samples = Vec::new();
    Sound::open(file.as_ref())?.fill(&mut samples, features.window())?;
    Ok(std::io::stdout().write_all(features.of(&samples).bytes())?)
}
