// The secret of a group whose options name none.
#pragma once

#include <string>

namespace tensorcall::agents {

// Reads the user's token file, making it first if there is none. Throws JoinError.
std::string user_token();

}  // namespace tensorcall::agents
