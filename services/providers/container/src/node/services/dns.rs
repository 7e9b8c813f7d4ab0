//! The pods' name server, on the node's own address.

use std::{io, sync::Arc, time::Duration};

use hickory_proto::{
    op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{Name, RData, Record, RecordType},
    serialize::binary::{BinEncodable, BinEncoder},
};
use tokio::{
    net::{TcpStream, UdpSocket},
    sync::{Semaphore, watch},
    time::timeout,
};

use super::{
    table::ServiceTable,
    upstream::{self, read_message, write_message},
    zone::{Lookup, TTL, Zone},
};
use crate::{
    error::ActionContext,
    node::network_settings::{DNS_PORT, NetworkSettings},
    relay::{IpProtocol, MAX_DATAGRAM_BYTES, Networks, Place, tcp},
};

/// The most queries that may wait at once, for other servers or for the first Services.
const MAX_WAITING: usize = 1024;

/// After a reboot, pods start before the Services arrive. A query waits this long for them.
const LOADING_TIMEOUT: Duration = Duration::from_secs(4);

const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The longest chain of ExternalName Services that is followed.
const MAX_ALIASES: usize = 8;

/// The longest datagram that is sent, however much a client offers to take.
const MAX_UDP_ANSWER_BYTES: u16 = 4096;

pub struct NameServer {
    table: watch::Receiver<ServiceTable>,
    settings: Arc<NetworkSettings>,
    networks: Networks,
    /// Answers from the table need no room, so a slow server elsewhere holds none of them up.
    room_to_wait: Semaphore,
}

impl NameServer {
    /// Serves over UDP and TCP, for as long as the process lives.
    pub async fn start(
        table: watch::Receiver<ServiceTable>,
        settings: Arc<NetworkSettings>,
        networks: Networks,
    ) -> io::Result<()> {
        let place = Place::in_node((settings.range.gateway(), DNS_PORT));
        let socket = networks.bind_udp(place).await.cannot("serve DNS")?;
        let listener = networks.listen(place).await.cannot("serve DNS")?;
        let server = Arc::new(Self {
            table,
            settings,
            networks,
            room_to_wait: Semaphore::new(MAX_WAITING),
        });

        tokio::spawn(server.clone().serve_udp(socket.into()));
        tokio::spawn(tcp::accept_all(listener, move |client, _| {
            server.clone().serve_tcp(client)
        }));
        Ok(())
    }

    async fn serve_udp(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
                continue;
            };
            let query = buffer[..length].to_vec();
            let server = self.clone();
            let socket = socket.clone();
            // The task needs no owner: it ends at once, or has one of the places to wait.
            tokio::spawn(async move {
                if let Some(answer) = server.answer(&query, IpProtocol::Udp).await {
                    let _ = socket.try_send_to(&answer, client);
                }
            });
        }
    }

    async fn serve_tcp(self: Arc<Self>, mut client: TcpStream) {
        let mut exchange = async || {
            let query = read_message(&mut client).await.ok()?;
            let answer = self.answer(&query, IpProtocol::Tcp).await?;
            write_message(&mut client, &answer).await.ok()
        };
        while let Ok(Some(())) = timeout(TCP_IDLE_TIMEOUT, exchange()).await {}
    }

    /// `None` for what is not a query.
    async fn answer(&self, bytes: &[u8], protocol: IpProtocol) -> Option<Vec<u8>> {
        let query = Message::from_vec(bytes).ok()?;
        if query.metadata.message_type != MessageType::Query {
            return None;
        }
        let mut response = response_to(&query);
        response.metadata.response_code = match &query.queries[..] {
            _ if query.metadata.op_code != OpCode::Query => ResponseCode::NotImp,
            [question] => match self.lookup(&question.name, question.query_type).await {
                Some(Lookup::Foreign) => match self.ask_upstream(bytes, protocol).await {
                    Ok(answer) => return Some(answer),
                    Err(code) => code,
                },
                first => self.fill(&mut response, question, first, protocol).await,
            },
            _ => ResponseCode::FormErr,
        };

        let limit = match protocol {
            IpProtocol::Udp => query.max_payload().min(MAX_UDP_ANSWER_BYTES),
            IpProtocol::Tcp => u16::MAX,
        };
        encode(&response, limit)
    }

    /// `None` if that cannot be known, since the Services have not arrived.
    async fn lookup(&self, name: &Name, kind: RecordType) -> Option<Lookup> {
        let found = self.with_zone(|zone| zone.lookup(name, kind));
        if found != Lookup::Absent || self.table.borrow().is_complete() {
            return Some(found);
        }
        let _waiting = self.room_to_wait.try_acquire().ok()?;
        let mut table = self.table.clone();
        let loaded = async { table.wait_for(ServiceTable::is_complete).await.is_ok() };
        timeout(LOADING_TIMEOUT, loaded).await.ok()?;
        Some(self.with_zone(|zone| zone.lookup(name, kind)))
    }

    fn with_zone<T>(&self, read: impl FnOnce(Zone) -> T) -> T {
        read(Zone {
            table: &self.table.borrow(),
            pod_range: self.settings.range,
        })
    }

    /// Adds the records of a name in the cluster, and of the names that it is an alias of.
    async fn fill(
        &self,
        response: &mut Message,
        question: &Query,
        mut found: Option<Lookup>,
        protocol: IpProtocol,
    ) -> ResponseCode {
        response.metadata.authoritative = true;
        let kind = question.query_type;
        let mut name = question.name.clone();
        for _ in 0..MAX_ALIASES {
            let mut records = match found {
                None => return ResponseCode::ServFail,
                Some(Lookup::Found(records)) if !records.is_empty() => records,
                Some(Lookup::Foreign) => {
                    return self
                        .fill_from_upstream(response, name, kind, protocol)
                        .await;
                }
                Some(nothing) => {
                    let authority = self.with_zone(|zone| zone.start_of_authority());
                    response.authorities.extend(authority);
                    return match nothing {
                        Lookup::Absent => ResponseCode::NXDomain,
                        _ => ResponseCode::NoError,
                    };
                }
            };

            // Most clients take the first address, so the order is what spreads them.
            fastrand::shuffle(&mut records);
            let record = |data: &RData| Record::from_rdata(name.clone(), TTL, data.clone());
            response.answers.extend(records.iter().map(record));
            match &records[0] {
                RData::CNAME(alias) if kind != RecordType::CNAME => name = alias.0.clone(),
                _ => return ResponseCode::NoError,
            }
            found = self.lookup(&name, kind).await;
        }
        ResponseCode::ServFail
    }

    /// Adds the records of an ExternalName's target, since a pod's resolver follows no alias by
    /// itself. The alias is an answer even if its target has none.
    async fn fill_from_upstream(
        &self,
        response: &mut Message,
        name: Name,
        kind: RecordType,
        protocol: IpProtocol,
    ) -> ResponseCode {
        let mut query = Message::query();
        query.metadata.recursion_desired = true;
        query.add_query(Query::query(name, kind));
        query.edns.clone_from(&response.edns);

        let bytes = query.to_vec().unwrap_or_default();
        match self
            .ask_upstream(&bytes, protocol)
            .await
            .map(|bytes| Message::from_vec(&bytes))
        {
            Ok(Ok(answer)) if answer.metadata.id == query.metadata.id => {
                response.metadata.truncation = answer.metadata.truncation;
                response.answers.extend(answer.answers);
                ResponseCode::NoError
            }
            Err(ResponseCode::NXDomain) => ResponseCode::NoError,
            _ => ResponseCode::ServFail,
        }
    }

    /// The error is the code to answer with.
    async fn ask_upstream(
        &self,
        query: &[u8],
        protocol: IpProtocol,
    ) -> Result<Vec<u8>, ResponseCode> {
        let servers = upstream::servers(&self.settings);
        if servers.is_empty() {
            // Any other code would end a resolver's walk through its search domains.
            return Err(ResponseCode::NXDomain);
        }
        let _waiting = self
            .room_to_wait
            .try_acquire()
            .or(Err(ResponseCode::ServFail))?;
        let answer = upstream::ask(&self.networks, &servers, query, protocol).await;
        answer.ok_or(ResponseCode::ServFail)
    }
}

fn response_to(query: &Message) -> Message {
    let mut response = Message::response(query.metadata.id, query.metadata.op_code);
    response.metadata = Metadata::response_from_request(&query.metadata);
    response.metadata.recursion_available = true;
    response.queries.clone_from(&query.queries);
    if query.edns.is_some() {
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_UDP_ANSWER_BYTES);
        response.set_edns(edns);
    }
    response
}

/// Records that do not fit are left out, and the message says that it is truncated.
fn encode(message: &Message, limit: u16) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_max_size(limit);
    message.emit(&mut encoder).ok()?;
    // The encoder leaves the beginning of the record that did not fit behind the message.
    let length = encoder.offset();
    bytes.truncate(length);
    Some(bytes)
}
