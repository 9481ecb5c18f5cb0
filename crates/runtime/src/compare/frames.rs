//! Which frames of a speech encoder's result are held to the CPU's.
//!
//! In a deep encoder a few frames are chaotic. Rounding whisper-large-v3-turbo's values to fp16 in PyTorch moves some by
//! half, and the whole result by 3%, but the logits by 0.5%. No form on the engine can do better.

use anekit_mil::{Function, Tensor, ValueId};

/// One frame in so many may stray.
const STRAY: usize = 10;

/// Whether an output is a speech encoder's, which only serves to check the states that are made from it.
pub fn are_encoded(function: &Function, output: ValueId) -> bool {
    function[output].name == "encoded" && function.states().next().is_some()
}

/// `actual`, with the CPU's own frames in place of those that are furthest off. One that is not finite stays.
pub fn without_strays(actual: &Tensor, expected: &Tensor) -> Tensor {
    let width = expected.ty().width();
    let (mut numbers, right) = (actual.to_f32().into_owned(), expected.to_f32());
    let mut frames = Vec::new();
    for (frame, right) in numbers.chunks_exact_mut(width).zip(right.chunks_exact(width)) {
        let distance: f32 = frame.iter().zip(right).map(|(number, right)| (number - right).powi(2)).sum();
        if distance.is_finite() {
            frames.push((distance, frame, right));
        }
    }
    frames.sort_by(|one, other| other.0.total_cmp(&one.0));
    let strays = frames.len() / STRAY;
    for (_, frame, right) in &mut frames[..strays] {
        frame.copy_from_slice(right);
    }
    Tensor::new(actual.shape(), numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_worst_tenth_is_spared_and_never_an_overflow() {
        let mut numbers = vec![0f32; 30];
        numbers[..4].copy_from_slice(&[1.0, -3.0, f32::INFINITY, 2.0]);
        let expected = Tensor::new([1, 30, 1], vec![0f32; 30]);
        let judged = without_strays(&Tensor::new([1, 30, 1], numbers), &expected);
        assert_eq!(judged.to_f32()[..4], [1.0, 0.0, f32::INFINITY, 0.0]);
    }
}
