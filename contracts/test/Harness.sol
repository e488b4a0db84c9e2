// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {Escrow} from "../Escrow.sol";
import {Fli} from "../Fli.sol";

/// @notice Runs whole FLI histories in one call, for comparison with the Python code.
contract FliHarness {
    struct Round {
        uint256 budget;
        uint256[] costs;
        uint256[] sharesPpm;
    }

    /// @return history Each party's pay, debt and wait after each round.
    function run(Round[] calldata rounds, uint256 omega, bool capped)
        external
        pure
        returns (uint256[3][][] memory history)
    {
        Fli.Party[] memory parties = Fli.newParties(rounds[0].costs.length);
        history = new uint256[3][][](rounds.length);
        for (uint256 r = 0; r < rounds.length; ++r) {
            for (uint256 i = 0; i < parties.length; ++i) {
                (parties[i].cost, parties[i].sharePpm) = (rounds[r].costs[i], rounds[r].sharesPpm[i]);
            }
            uint256[] memory pay = Fli.share(parties, rounds[r].budget, omega, capped);
            history[r] = new uint256[3][](parties.length);
            for (uint256 i = 0; i < parties.length; ++i) {
                history[r][i] = [pay[i], parties[i].debt, parties[i].wait];
            }
        }
    }
}

/// @notice A member or buyer that, when paid, withdraws again or refuses the money.
contract HostilePayee {
    Escrow private _escrow;
    bool private immutable REFUSES;
    uint256 public secondWithdrawals;

    constructor(bool refuses) {
        REFUSES = refuses;
    }

    function relay(Escrow escrow, bytes calldata data) external payable {
        _escrow = escrow;
        (bool done, bytes memory reason) = address(escrow).call{value: msg.value}(data);
        if (!done) {
            assembly ("memory-safe") {
                revert(add(reason, 32), mload(reason))
            }
        }
    }

    receive() external payable {
        require(!REFUSES);
        try _escrow.withdraw(payable(address(this))) {
            ++secondWithdrawals;
        } catch {}
    }
}
