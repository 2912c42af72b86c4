package redis

import (
	"context"
	"slices"

	goredis "github.com/redis/go-redis/v9"

	"github.com/mailroom/mailroom/transport/broker"
)

// The letter box is a stream with no groups, which its first letter makes. Beside it
// is an index, a hash from each serial to the IDs of its entries. Only a deletion
// brings the index up to date, so it covers every letter, whoever wrote it.

// letterPrelude has scan, which visits the entries after an ID for as long as the
// budget lasts. It returns the last ID that it saw, and whether the stream has ended.
const letterPrelude = budget + `
local box, index = unpack(KEYS)
local function scan(after, visit)
	while has_budget() do
		local entry = redis.call('XRANGE', box, '(' .. after, '+', 'COUNT', 1)[1]
		if not entry then return after, true end
		spend(entry[2])
		visit(entry[1], entry[2])
		after = entry[1]
	end
	return after, false
end
`

// A full server takes a letter, since the message cannot be acknowledged without it.
var putLetterScript = goredis.NewScript(evenWhenFull + `return redis.call('XADD', KEYS[1], '*', unpack(ARGV))`)

// readLettersScript returns the ID after which to go on, or "" at the end, and a page of letters.
var readLettersScript = goredis.NewScript("#!lua flags=no-writes\n" + letterPrelude + `
local page = {}
local last, ended = scan(ARGV[1], function(_, fields) page[#page + 1] = fields end)
return {ended and '' or last, page}`)

// deleteLettersScript takes the name of the serial's field, and serials. It returns 0, and
// deletes nothing, until the index is complete. The index's field "" says how far it has got.
var deleteLettersScript = goredis.NewScript(evenWhenFull + letterPrelude + `
if redis.call('HLEN', index) > redis.call('XLEN', box) + 1 then redis.call('UNLINK', index) end -- others have deleted letters
local last, ended = scan(redis.call('HGET', index, '') or '0-0', function(id, fields)
	for i = 1, #fields, 2 do
		local serial = fields[i + 1]
		if fields[i] == ARGV[1] and serial ~= '' then
			redis.call('HSET', index, serial, (redis.call('HGET', index, serial) or '') .. ' ' .. id)
		end
	end
end)
redis.call('HSET', index, '', last)
if not ended then return 0 end
for i = 2, #ARGV do
	if ARGV[i] ~= '' then
		for id in string.gmatch(redis.call('HGET', index, ARGV[i]) or '', '%S+') do redis.call('XDEL', box, id) end
		redis.call('HDEL', index, ARGV[i])
	end
end
if redis.call('XLEN', box) == 0 then redis.call('UNLINK', index) end
return 1`)

func letterKeys(box string) []string {
	stream := keyOf(box)
	return []string{stream, tagOf(stream) + "serials"}
}

func (*driver) DeclareLetters(context.Context, string) error { return nil }

func (d *driver) PutLetter(ctx context.Context, box string, r broker.Record) error {
	stream := keyOf(box)
	_, err := d.writer.write(ctx, stream, script(ctx, putLetterScript, []string{stream}, fieldsOf(r)...))
	return err
}

func (d *driver) Letters(ctx context.Context, box string, use func(broker.Record)) error {
	for after := "0-0"; after != ""; {
		reply, err := readLettersScript.Run(ctx, d.client, []string{keyOf(box)}, after).Slice()
		if err != nil {
			return classify(err)
		}
		after, _ = reply[0].(string)
		page, _ := reply[1].([]any)
		for _, fields := range page {
			use(recordOf(fields))
		}
	}
	return nil
}

func (d *driver) DeleteLetters(ctx context.Context, box string, serials []string) error {
	for chunk := range slices.Chunk(serials, perScript) {
		args := []any{broker.SerialHeader}
		for _, serial := range chunk {
			args = append(args, serial)
		}
		for done := false; !done; {
			var err error
			done, err = deleteLettersScript.Run(ctx, d.client, letterKeys(box), args...).Bool()
			if err != nil {
				return classify(err)
			}
		}
	}
	return nil
}
