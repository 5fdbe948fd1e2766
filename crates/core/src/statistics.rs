//! Estimators that a few wild steps do not move.

/// Interpolates between neighbours, as most tools do.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    let place = values.len().checked_sub(1)? as f64 * share.clamp(0.0, 1.0);
    let (_, below, above) = values.select_nth_unstable_by(place as usize, f64::total_cmp);
    let above = above.iter().copied().min_by(f64::total_cmp).unwrap_or(*below);
    Some(*below + (above - *below) * place.fract())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.into_iter().fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| sum / count)
}

/// The median absolute deviation, scaled to match the standard deviation of a normal distribution.
pub fn spread(values: &[f64]) -> f64 {
    let centre = median(values.iter().copied()).unwrap_or(0.0);
    1.4826 * median(values.iter().map(|value| (value - centre).abs())).unwrap_or(0.0)
}

/// The standard error of the median of `count` values with this spread.
pub fn median_error(spread: f64, count: usize) -> f64 {
    1.2533 * spread / (count.max(1) as f64).sqrt()
}

/// The chance of at least `hits` in `tries`, each with `chance`. It is exact in the tail, and 1
/// where the hits are no more than expected.
pub fn binomial_tail(hits: usize, tries: usize, chance: f64) -> f64 {
    if hits as f64 <= tries as f64 * chance {
        return 1.0;
    }
    let ways: f64 = (0..hits).map(|hit| ((tries - hit) as f64 / (hit + 1) as f64).ln()).sum();
    let mut term = (ways + hits as f64 * chance.ln() + (tries - hits) as f64 * (-chance).ln_1p()).exp();
    let mut tail = 0.0;
    for more in hits..=tries {
        tail += term;
        term *= (tries - more) as f64 / (more + 1) as f64 * chance / (1.0 - chance);
        if term <= tail * 1e-9 {
            break;
        }
    }
    tail
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(median([4.0, 1.0, 3.0, 2.0]), Some(2.5));
        assert_eq!(quantile([1.0, 2.0, 3.0], 1.0), Some(3.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn the_binomial_tail_matches_counting() {
        assert!((binomial_tail(8, 10, 0.5) - 56.0 / 1024.0).abs() < 1e-9);
        assert!((binomial_tail(3, 3, 0.25) - 1.0 / 64.0).abs() < 1e-9);
    }
}
