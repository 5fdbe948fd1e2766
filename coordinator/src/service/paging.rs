//! Pages of a list, by a key that stays valid while items come and go.

use sliceprof_core::ApiError;
use sliceprof_core::spec::JobRef;

use crate::access::Principal;

const DEFAULT_SIZE: usize = 50;
const MAX_SIZE: usize = 500;

/// The first page of those `items` that `caller` may see, and the token for the next.
pub async fn page<T>(
    caller: &Principal,
    items: impl IntoIterator<Item = T>,
    size: i32,
    job: impl Fn(&T) -> JobRef,
    token: impl Fn(&T) -> String,
) -> Result<(Vec<T>, String), ApiError> {
    let size = match usize::try_from(size) {
        Ok(0) => DEFAULT_SIZE,
        Ok(size) => size.min(MAX_SIZE),
        Err(_) => {
            return Err(ApiError::invalid(format!("the page size is {size}; give one from 1 to {MAX_SIZE}")));
        }
    };
    let mut page = Vec::new();
    for item in items {
        if !caller.covers(&job(&item)).await? {
            continue;
        } else if page.len() == size {
            let next = page.last().map(&token).unwrap_or_default();
            return Ok((page, next));
        }
        page.push(item);
    }
    Ok((page, String::new()))
}
