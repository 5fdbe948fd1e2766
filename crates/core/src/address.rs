//! Where a profiler listens.

use std::collections::HashSet;
use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ApiError;

/// `HOST:PORT`, with an IPv6 host in brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Reads a list as people type it: trimmed, blanks dropped, `grpc://` stripped, duplicates merged.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, ApiError> {
        let items = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty());
        let mut addresses = items.map(str::parse).collect::<Result<Vec<Self>, _>>()?;
        let mut seen = HashSet::new();
        addresses.retain(|address| seen.insert(address.clone()));
        if addresses.is_empty() {
            return Err(ApiError::invalid("the address list is empty; give HOST:PORT, as in localhost:9012"));
        }
        Ok(addresses)
    }
}

impl FromStr for Address {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let refuse =
            |why| ApiError::invalid(format!("address {text:?} {why}; write HOST:PORT, as in localhost:9012"));
        let bare = text.trim();
        let bare = bare.strip_prefix("grpc://").unwrap_or(bare).trim_end_matches('/');
        let (host, port) = bare.rsplit_once(':').ok_or_else(|| refuse("has no port"))?;
        let port = port
            .parse()
            .ok()
            .filter(|port| *port != 0)
            .ok_or_else(|| refuse("has no port from 1 to 65535"))?;
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inner) => inner.parse::<Ipv6Addr>().map_err(|_| refuse("has a bad IPv6 host"))?.to_string(),
            None if is_host_name(host) => host.to_ascii_lowercase(),
            None => return Err(refuse("has a bad host")),
        };
        Ok(Self { host, port })
    }
}

fn is_host_name(host: &str) -> bool {
    (1..=253).contains(&host.len()) && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl TryFrom<String> for Address {
    type Error = ApiError;
    fn try_from(text: String) -> Result<Self, ApiError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_type_them() {
        let list = Address::parse_list(" grpc://A:1, ,a:1,\n[0::1]:2,").unwrap();
        assert_eq!(list.iter().map(Address::to_string).collect::<Vec<_>>(), ["a:1", "[::1]:2"]);
    }

    #[test]
    fn a_malformed_address_is_named() {
        for text in ["host", "host:0", "host:70000", ":1", "http://host:1", "::1:2", "a/b:1"] {
            assert!(Address::parse_list(text).unwrap_err().message.contains(text), "{text}");
        }
    }
}
