//! A network of IPv4 or IPv6, as in `10.0.0.0/8`.

use std::net::IpAddr;
use std::str::FromStr;

/// The addresses that share a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr {
    /// Its bits after the prefix are ignored.
    pub address: IpAddr,
    pub prefix_bits: u32,
}

impl Cidr {
    /// The network of that address alone.
    pub fn host(address: IpAddr) -> Self {
        Self { address, prefix_bits: if address.is_ipv4() { 32 } else { 128 } }
    }

    /// The mask and the masked value of each 32 bits of the address, from the first.
    pub(super) fn words(self) -> impl Iterator<Item = (u32, u32)> {
        let (bits, count) = match self.address {
            IpAddr::V4(address) => (u128::from(address.to_bits()) << 96, 1),
            IpAddr::V6(address) => (address.to_bits(), 4),
        };
        let mask = !u128::MAX.checked_shr(self.prefix_bits).unwrap_or(0);
        let word = |bits: u128, index: u32| (bits >> (96 - 32 * index)) as u32;
        (0..count).map(move |index| (word(mask, index), word(bits & mask, index)))
    }
}

impl FromStr for Cidr {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a network such as 10.0.0.0/8 or fd00::/64, or an address";
        let (address, prefix) = text.split_once('/').unzip();
        let host = Self::host(address.unwrap_or(text).parse().map_err(|_| EXPECTED)?);
        match prefix.map(str::parse) {
            None => Ok(host),
            Some(Ok(bits)) if bits <= host.prefix_bits => Ok(Self { prefix_bits: bits, ..host }),
            Some(_) => Err(EXPECTED),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Cidr;

    #[test]
    fn a_network_is_its_prefix_and_an_address_is_a_network_of_one() {
        let words = |text: &str| text.parse().map(|cidr: Cidr| Vec::from_iter(cidr.words())).ok();
        assert_eq!(words("10.1.2.3/12"), Some(vec![(0xfff0_0000, 0x0a00_0000)]));
        assert_eq!(words("10.1.2.3"), Some(vec![(!0, 0x0a01_0203)]));
        assert_eq!(words("10.1.2.3/0"), Some(vec![(0, 0)]));
        let ipv6 = vec![(!0, 0xfd00_0001), (0xff00_0000, 0xab00_0000), (0, 0), (0, 0)];
        assert_eq!(words("fd00:1:abcd::1/40"), Some(ipv6));
        for text in ["", "10.0.0.0/33", "::/129", "10.0.0.0/", "10.0.0/8", "host/8"] {
            assert_eq!(words(text), None, "{text}");
        }
    }
}
